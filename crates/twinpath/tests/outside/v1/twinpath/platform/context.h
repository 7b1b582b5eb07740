/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* In place of the part of platform/bpf.h that knows the engine's lanes. */
#pragma once

/* The verifier takes a global function's pointers for ones that may be null. */
#define TP_COLD(name, body)                                                                   \
	__attribute__((noinline, weak)) int name##_outside(                                   \
		struct xdp_md *md, struct tp_packet *packet, struct tp_lane *lane, u64 value) \
	{                                                                                     \
		struct tp_ctx ctx = { .md = md, .lane = lane, .packet = packet };             \
		return packet && lane ? (int)body(&ctx, value) : -1;                          \
	}                                                                                     \
	tp_inline int name(struct tp_ctx *ctx, u64 value)                                     \
	{                                                                                     \
		return name##_outside(ctx->md, ctx->packet, ctx->lane, value);                \
	}                                                                                     \
	_Static_assert(1, "")

const volatile struct tp_stage tp_outside_stage TP_SECTION(".rodata.outside");

tp_inline const volatile struct tp_stage *tp_stage(struct tp_ctx *ctx)
{
	return &tp_outside_stage;
}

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
