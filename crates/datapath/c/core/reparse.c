/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* reparse.h as a stage of the user engine. The kernel engine has it in plugin/plugin.c. */
#include "reparse.h"

tp_inline enum tp_verdict reparse_act(struct tp_ctx *ctx)
{
	return tp_reparse(ctx, tp_length(ctx) + ctx->frame->missing, ctx->frame->verdict);
}

TP_FUNCTION(.act = reparse_act);
