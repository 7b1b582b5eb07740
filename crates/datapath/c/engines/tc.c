/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The `outbound` step of the function in TP_SOURCE, which follows postrouting.c. */
#define TP_AT_TC
#include TP_SOURCE

#include "tc.h"

TP_SECTION("tc") int tp_out_link(struct __sk_buff *skb)
{
	struct tp_ctx ctx;

	return tp_enter(&ctx, skb) ? tp_go_on(&ctx, tp_steps.outbound(&ctx)) : TC_ACT_UNSPEC;
}
