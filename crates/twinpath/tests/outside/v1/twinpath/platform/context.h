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
