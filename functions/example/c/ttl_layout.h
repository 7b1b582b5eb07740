/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code gives ttl.c. Rust is generated from this. */
#pragma once

#include <twinpath/types.h>

struct ttl_settings {
	u64 least;
};
