/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Stands in for an empty chain. */
#include <twinpath/function.h>

tp_inline enum tp_verdict nothing_act(struct tp_ctx *ctx)
{
	return TP_NEXT;
}

TP_FUNCTION(.act = nothing_act);
