/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Finds the session that an ICMP error is about, and translates the error: RFC 5508. */
#pragma once

#include <twinpath/quote.h>

#include "session.h"

/*
 * Parses the quote of an ICMP error into `quoted`, and puts the key of the quoted packet's replies
 * into `other`. False if the error is not on its way to the sender of a packet that has a key.
 */
tp_inline bool session_parse_quote(struct tp_ctx *ctx, struct session_work *work)
{
	struct tp_flow key;

	if (!tp_parse_quote(ctx, &work->quoted) || !session_key_of(&work->quoted.flow, &key))
		return false;
	work->other = tp_flow_reverse(&key);
	tp_barrier();
	return true;
}

/*
 * Finds the session that an ICMP error is about. It neither renews nor ends it: RFC 5508, REQ-6.
 * Call it from TP_COLD.
 */
tp_inline bool session_find_quoted(struct tp_ctx *ctx, const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);

	return session_parse_quote(ctx, work) &&
	       session_get(ctx, sessions, &work->other, tp_now_seconds(ctx));
}

/* Then translates the error, quote and all. */
tp_inline void session_translate_error(struct tp_ctx *ctx, const struct session_table *sessions)
{
	struct session_work *work = sessions->work(ctx);

	tp_barrier();
	work->other = tp_table_key(ctx, &sessions->table, &work->hit.record, !work->hit.side);
	tp_barrier();
	tp_rewrite_icmp_error(ctx, &work->quoted, &work->other);
}
