/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code gives synthetic.c. */
#pragma once

#include <twinpath/types.h>

#define SYNTHETIC_MAX_CHECKSUMS 256

struct synthetic_settings {
	u32 checksums;
	u32 lines; /* 0 for no access */
};

/* A count, with a cache line to itself. */
struct synthetic_line {
	u64 count;
	u64 unused[7];
};
