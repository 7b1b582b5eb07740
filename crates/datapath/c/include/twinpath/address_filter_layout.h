/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A Bloom filter, which rules an address out without a lookup. From the top, the bits of an
 * address's hash choose a word, and then two bits in it.
 */
#pragma once

#include "types.h"

#define TP_ADDRESS_FILTER_ORDER 5
#define TP_ADDRESS_FILTER_MIXER 0x5851f42d4c957f2dull

struct tp_address_filter {
	u64 word[1 << TP_ADDRESS_FILTER_ORDER];
};
