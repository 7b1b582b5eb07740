/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The function interface at TC egress, for the `outbound` step. The frame is the linear part of a
 * socket buffer: it has the headers, and the payload may be elsewhere.
 */
#pragma once

#define TP_CONTEXT struct __sk_buff
#include "bpf.h"

TP_HELPER(skb_pull_data, long, struct __sk_buff *skb, u32 length);
TP_HELPER(l4_csum_replace, long, struct __sk_buff *skb, u32 offset, u64 from, u64 to, u64 flags);

/* Linux has chosen the route, the segment size and the place of the checksum: the size is fixed. */
tp_inline bool tp_move_head(struct tp_ctx *ctx, int delta)
{
	return false;
}

tp_inline bool tp_trim(struct tp_ctx *ctx, u32 length)
{
	return false;
}
