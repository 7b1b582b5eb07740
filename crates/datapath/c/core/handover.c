/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Stands in the kernel engine's chain where the user engine's has a function in Rust, and ends it.
 * A packet goes on in a worker, or not at all.
 */
#include <twinpath/function.h>

#include "handover_layout.h"

#define TP_IS_HANDOVER

TP_SETTINGS(struct handover_ticket);

/* TP_NEXT has the engine offer the frame to its queue's worker. */
tp_inline enum tp_verdict handover_act(struct tp_ctx *ctx)
{
	struct handover_note *note;

	if (tp_length(ctx) + sizeof(*note) > tp_stage(ctx)->socket_frame_max ||
	    !tp_move_head(ctx, -(int)sizeof(*note)))
		return tp_drop(ctx, HANDOVER_NO_ROOM);
	note = tp_data(ctx, 0, sizeof(*note));
	if (!note)
		return tp_drop(ctx, HANDOVER_NO_ROOM);
	note->ticket = *tp_settings(ctx);
	note->headers = ctx->packet->headers;
	note->arrived = ctx->packet->arrived;
	note->sender_be = ctx->packet->sender_be;
	return TP_NEXT;
}

TP_FUNCTION(.act = handover_act);
