/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The author's file, TP_AUTHOR, with any verdict that is not a function's to give made a drop. */
#include TP_AUTHOR

tp_inline enum tp_verdict tp_checked_act(struct tp_ctx *ctx)
{
	u32 verdict = tp_steps.act(ctx);

	return tp_likely(verdict <= TP_BOUNCE) ? verdict : TP_DROP;
}

tp_inline struct tp_steps tp_checked_steps(void)
{
	struct tp_steps steps = tp_steps;

	steps.act = tp_checked_act;
	return steps;
}
#define tp_steps tp_checked_steps()
