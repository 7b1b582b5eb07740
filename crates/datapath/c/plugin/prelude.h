/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What comes just before the author's file in a build for BPF. */
#pragma once

#include <twinpath/function.h>

/* Code that was ported from XDP may give these names a meaning of its own. */
#undef XDP_ABORTED
#undef XDP_DROP
#undef XDP_PASS
#undef XDP_TX
#undef XDP_REDIRECT

/* The verifier would blame the access. This is a macro so that the error has the author's line. */
__attribute__((error("the size must be a constant"))) void tp_data_of_a_variable_size(void);
#define tp_data(ctx, offset, size)                                            \
	(__builtin_constant_p(size) ? (void)0 : tp_data_of_a_variable_size(), \
	 tp_data(ctx, offset, size))

/* For BPF, clang 14 makes the builtin a call into the C library, even with a constant size. */
tp_inline int tp_memcmp(const void *a, const void *b, u64 size)
{
	for (u64 i = 0; i < size; i++) {
		int difference = ((const u8 *)a)[i] - ((const u8 *)b)[i];

		if (difference)
			return difference;
	}
	return 0;
}
#define __builtin_memcmp tp_memcmp
