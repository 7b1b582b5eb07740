/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * What the programs at TC egress share. As in xdp.c each is joined to the next by a tail call.
 * Linux runs TC with soft interrupts off and never from within XDP, so the CPU's slot is free.
 */
#pragma once

#include <linux/pkt_cls.h>

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_MAP(tp_next, BPF_MAP_TYPE_PROG_ARRAY, 4);
/* Has core/ipsec_out.c while the host has IPsec policies, and else nothing. */
TP_MAP(tp_ipsec, BPF_MAP_TYPE_PROG_ARRAY, 4);

/* TC_ACT_UNSPEC leaves the packet to the other programs and filters on the hook. */
tp_inline int tp_go_on(struct tp_ctx *ctx, enum tp_verdict verdict)
{
	if (verdict != TP_NEXT)
		return TC_ACT_SHOT;
	if (!(tp_stage(ctx)->flags & TP_STAGE_LAST))
		TP_JUMP(ctx->md, tp_next);
	else if (tp_headers(ctx)->flags & TP_REWRITTEN)
		TP_JUMP(ctx->md, tp_ipsec);
	return TC_ACT_UNSPEC;
}
