/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Ingress as a stage of the user engine. The kernel engine has it inside the first function. */
#include "ingress.h"

#include "account.h"

tp_inline enum tp_verdict ingress_act(struct tp_ctx *ctx)
{
	enum tp_fault fault = tp_ingress(ctx, tp_length(ctx) + ctx->frame->missing);

	ctx->packet->port = tp_stage(ctx)->port;
	if (tp_likely(!fault))
		return TP_NEXT;
	tp_account_fault(tp_totals(ctx->lane, ctx->packet), fault);
	return TP_DROP;
}

TP_FUNCTION(.act = ingress_act);
