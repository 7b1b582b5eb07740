/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* A bit for each hash of an address. A clear one rules the address out without a lookup. */
#pragma once

#include "types.h"

#define TP_ADDRESS_FILTER_ORDER 9
#define TP_ADDRESS_FILTER_MIXER 0x9e3779b1

struct tp_address_filter {
	u64 word[(1 << TP_ADDRESS_FILTER_ORDER) / 64];
};
