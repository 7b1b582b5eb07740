/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code gives macswap.c. */
#pragma once

#include <twinpath/types.h>

struct macswap_settings {
	u64 verdict; /* enum tp_verdict */
};
