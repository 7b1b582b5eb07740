/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The kernel engine's side of the function interface. function.h describes each call. */
#pragma once

#define TP_CONTEXT struct xdp_md
#include "bpf.h"

TP_HELPER(xdp_adjust_head, long, struct xdp_md *md, int delta);
TP_HELPER(xdp_adjust_tail, long, struct xdp_md *md, int delta);

tp_inline bool tp_move_head(struct tp_ctx *ctx, int delta)
{
	return !bpf_xdp_adjust_head(ctx->md, delta);
}

tp_inline bool tp_trim(struct tp_ctx *ctx, u32 length)
{
	int delta = length - tp_length(ctx);

	return delta <= 0 && !bpf_xdp_adjust_tail(ctx->md, delta);
}
