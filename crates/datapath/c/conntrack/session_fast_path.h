/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A short cut for most of the packets that are translated: IPv4 in a plain frame, of a live session.
 * It reads only the words of the record that it needs, and copies it only for session_check_tcp().
 * It judges nothing: what it declines, session_follow() and tp_rewrite() take from the beginning.
 */
#pragma once

#include "session.h"

/* Whether session_prefetch() has found an entry. It may be stale, which the record then shows. */
tp_inline bool session_is_aimed(const struct session_work *work)
{
	return TP_PREFETCHES && work->aimed != TP_NO_ENTRY;
}

/* The bucket of a key that was prepared, or NULL if the key is not in it. */
tp_inline struct tp_bucket *session_bucket(struct tp_ctx *ctx, const struct session_table *sessions)
{
	const struct tp_place *place = &sessions->work(ctx)->place;
	struct tp_bucket *bucket = sessions->table.bucket(ctx, place->bucket);

	if (session_is_aimed(sessions->work(ctx)))
		return bucket;
	return bucket && tp_bucket_may_hold(bucket, place) ? bucket : NULL;
}

/* A record's number and side, from the first slot with the key's tag. Else it names no record. */
tp_inline u32 session_likeliest(struct tp_bucket *bucket, const struct session_work *work)
{
	const struct tp_place *place = &work->place;

	if (session_is_aimed(work))
		return work->aimed;
#pragma nounroll
	for (u32 step = 0; step <= TP_BUCKET_SLOTS; step++) {
		u32 entry = tp_load(tp_bucket_slot(bucket, place, step)) ^ place->tag;

		if (tp_likely(!(entry & place->tag_mask)))
			return entry;
	}
	return TP_NO_ENTRY;
}

/* Where the short cut is to leave what it finds. BPF has neither the registers nor the stack. */
tp_inline struct session_fast *session_fast_room(struct tp_ctx *ctx,
						 const struct session_table *sessions,
						 struct session_fast *local)
{
	struct session_fast *found = TP_PREFETCHES ? local : &sessions->work(ctx)->fast;

	found->before = 0;
	return found;
}

/* Whether a record has the packet's flow on this side. If so, `to` gets its translation. */
tp_inline bool session_fast_match(const struct tp_flow *flow, struct tp_record *record, u32 kind,
				  u32 side, bool may_wrap, struct tp_flow *to)
{
	u64 *word = record->word, ports = tp_load(&word[SESSION_PORTS]), differences;
	u64 *source = &word[kind & SESSION_OWN_SOURCE ? SESSION_SOURCE : SESSION_CLIENT];
	u32 reply;

	if (side) {
		differences = (tp_load(&word[SESSION_BACKEND]) ^ flow->src.word[0]) |
			      (tp_load(source) ^ flow->dst.word[0]) |
			      (ports >> 32 ^ (u32)flow->word);
		to->src.word[0] = tp_load(&word[SESSION_SERVICE]);
		to->dst.word[0] = tp_load(&word[SESSION_CLIENT]);
		reply = ports;
	} else {
		/* A note asks for more than a rewrite. */
		differences = (tp_load(&word[SESSION_CLIENT]) ^ flow->src.word[0]) |
			      (tp_load(&word[SESSION_SERVICE]) ^ flow->dst.word[0]) |
			      (u32)(ports ^ flow->word) | tp_load(&word[SESSION_NOTE]);
		to->src.word[0] = tp_load(source);
		to->dst.word[0] = tp_load(&word[SESSION_BACKEND]);
		/* A tunnel may lead to an IPv6 address. */
		if (may_wrap)
			differences |= tp_load(&word[SESSION_BACKEND + 1]);
		reply = ports >> 32;
	}
	to->word = flow->word >> 32 << 32 | (u32)(reply << 16 | reply >> 16);
	return !differences &&
	       (side ? (u16)(ports >> 32) && to->dport_be : may_wrap || to->dport_be);
}

tp_inline bool session_is_of(u64 control, u8 protocol)
{
	return !((control & TP_BUSY) |
		 ((tp_control_kind(control) & ~SESSION_OWN_SOURCE) ^ protocol));
}

/* The body of session_write_line(), for a plain packet that has been noted in the session `entry`. */
tp_inline int session_write_action(struct tp_ctx *ctx, const struct session_table *sessions,
				   const struct session_timeouts *timeouts, u32 entry)
{
	const struct tp_flow *flow = tp_flow(ctx);
	struct tp_record *record;
	struct tp_bucket *bucket;
	struct tp_flow to;
	u64 tag, control;

	if (!session_has_lines(timeouts, flow->protocol))
		return 0;
	session_end_run(ctx);
	tag = session_tag(ctx, sessions, session_stamp(ctx, timeouts, flow->protocol), entry);
	bucket = sessions->table.bucket(ctx, sessions->work(ctx)->place.bucket);
	if (!tag || !bucket || session_likeliest(bucket, sessions->work(ctx)) != entry)
		return 0;
	record = sessions->table.record(ctx, entry >> 1);
	if (!record)
		return 0;
	control = tp_load_ordered(&record->control);
	if (session_is_of(control, flow->protocol) &&
	    (u32)control == tp_control(0, SESSION_ESTABLISHED,
				       (tag >> SESSION_STAMP_SHIFT) / 2 * (SESSION_GRAIN + 1) +
					       SESSION_GRAIN) &&
	    session_fast_match(flow, record, tp_control_kind(control), entry & 1, true, &to) &&
	    tp_load_ordered(&record->control) == control)
		session_put_action(ctx, sessions, timeouts, tag, &to);
	return 0;
}

/* Checks a segment that has matched the record with this `control`. */
tp_inline bool session_check_fast(struct tp_ctx *ctx, const struct session_table *sessions,
				  struct tp_record *record, u32 entry, u64 control,
				  struct session_fast *found)
{
	struct tp_hit *hit = &sessions->work(ctx)->hit;

	hit->index = entry >> 1;
	hit->side = entry & 1;
	if (!tp_record_copy(record, &hit->record) || !tp_control_same(control, hit->record.control))
		return false;
	found->before = session_check_tcp(ctx, false);
	return found->before != SESSION_SUPERSEDED && found->before != SESSION_OVERTAKEN;
}

/* The arguments and the result of these two are as for session_follow_fast(). */
tp_inline bool session_follow_line(struct tp_ctx *ctx, const struct session_table *sessions,
				   const struct session_timeouts *timeouts, bool only_replies,
				   bool may_wrap, struct session_fast *found)
{
	const struct tp_headers plain = SESSION_FAST_HEADERS;
	struct tcp_glance glance = {};
	u32 entry;

	if (!session_expects_line(ctx, timeouts))
		return false;
	if (tp_flow(ctx)->protocol == TP_TCP) {
		const struct tp_tcp *tcp = tcp_header(ctx, &plain);

		if (tp_unlikely(!tcp))
			return false;
		glance = tcp_glance(ctx, tcp);
		if (tp_unlikely(tcp_asks_for_check(glance)))
			return false;
	}
	entry = session_read_action(ctx, sessions, timeouts, &found->to);
	if (entry == TP_NO_ENTRY || (only_replies && !(entry & 1)) ||
	    !(may_wrap || found->to.dport_be))
		return false;
	session_note_push(ctx, sessions, glance, entry >> 1, entry);
	found->flags = TP_REWRITTEN | (entry & 1) * TP_REPLY | TP_TRACKED;
	session_end_run(ctx);
	return true;
}

tp_inline bool session_follow_record(struct tp_ctx *ctx, const struct session_table *sessions,
				     struct tp_bucket *bucket,
				     const struct session_timeouts *timeouts, u32 renewable,
				     bool only_replies, bool may_wrap, struct session_fast *found)
{
	const struct tp_flow *flow = tp_flow(ctx);
	const struct tp_headers plain = SESSION_FAST_HEADERS;
	struct tp_record *record;
	u32 entry, now, state, renewed;
	bool needs_check = false;
	u8 protocol;
	u64 control;

	if (!session_is_plain(tp_headers(ctx)))
		return false;
	entry = session_likeliest(bucket, sessions->work(ctx));
	/* For want of stack. */
	if (!TP_PREFETCHES)
		sessions->work(ctx)->aimed = entry;
	record = sessions->table.record(ctx, entry >> 1);
	if (!record || (only_replies && !(entry & 1)))
		return false;
	control = tp_load_ordered(&record->control);
	protocol = flow->protocol;
	if (protocol == TP_TCP) {
		const struct tp_tcp *tcp = tcp_header(ctx, &plain);
		struct tcp_glance glance;

		if (tp_unlikely(!tcp))
			return false;
		glance = TP_PREFETCHES ? sessions->work(ctx)->glance : tcp_glance(ctx, tcp);
		tp_opaque(glance.signs);
		/* Now, so that both lines load at once. To another flow's record it is as a stray. */
		if (tp_unlikely(tcp_asks_for_check(glance))) {
			tp_fetch_early(session_sequences(ctx, sessions, entry >> 1));
			/* It will most likely need a new session. */
			if ((tcp->flags & (TP_TCP_SYN | TP_TCP_ACK)) == TP_TCP_SYN)
				return false;
			needs_check = true;
		} else {
			session_note_push(ctx, sessions, glance, entry >> 1, entry);
		}
	}
	state = tp_control_state(control);
	if (!session_is_of(control, protocol) ||
	    !session_fast_match(flow, record, tp_control_kind(control), entry & 1,
				may_wrap && (state == SESSION_ESTABLISHED || protocol == TP_TCP),
				&found->to))
		return false;

	now = tp_now_seconds(ctx);
	/* Any but a stream's first segment in a second. BPF has no stack to spare for this. */
	if (TP_PREFETCHES && protocol == TP_TCP && !needs_check &&
	    tp_likely((u32)control ==
		      tp_control(0, SESSION_ESTABLISHED,
				 session_expiry(timeouts, SESSION_ESTABLISHED, TP_TCP, now)))) {
		found->flags = TP_REWRITTEN | (entry & 1) * TP_REPLY | TP_TRACKED;
		return tp_load_ordered(&record->control) == control;
	}
	if (tp_control_expiry(control) <= now)
		return false;
	found->flags =
		TP_REWRITTEN | (entry & 1) * TP_REPLY | (state & SESSION_REPLIED ? TP_TRACKED : 0);
	if (protocol == TP_TCP) {
		if (tp_unlikely(
			    needs_check ||
			    !tcp_may_skip_check(state, entry & 1, may_wrap && !found->to.dport_be)))
			return session_check_fast(ctx, sessions, record, entry, control, found);
		renewable &= tcp_period_mask(session_timeout(timeouts, state, TP_TCP));
	} else if (session_next_state(state, entry & 1, protocol, 0) != state) {
		return false;
	}
	renewed = tp_control(0, state, session_expiry(timeouts, state, protocol, now));
	/* Either also shows that the words were those of one life of the record. */
	if (renewed == (u32)control) {
		if (tp_load_ordered(&record->control) != control)
			return false;
	} else if ((renewed ^ (u32)control) > renewable || renewed < (u32)control ||
		   tp_cas(&record->control, control, control >> 32 << 32 | renewed) != control) {
		return false;
	}
	tp_barrier();
	if (session_has_lines(timeouts, tp_flow(ctx)->protocol) && found->flags & TP_TRACKED)
		session_write_line(ctx, sessions->work(ctx)->aimed);
	return true;
}

enum session_outcome {
	SESSION_ABSENT, /* the table has no such key */
	SESSION_DECLINED,
	SESSION_FOLLOWED,
};

/*
 * Notes a TCP or UDP packet, whose key was prepared, in its session. `renewable` has the low bits in
 * which the expiry may change. `only_replies` leaves out the side that began it, and `may_wrap` lets
 * in the sessions of direct return.
 */
tp_inline enum session_outcome session_follow_fast(struct tp_ctx *ctx,
						   const struct session_table *sessions,
						   const struct session_timeouts *timeouts,
						   u32 renewable, bool only_replies, bool may_wrap,
						   struct session_fast *found)
{
	struct tp_bucket *bucket;

	if (session_follow_line(ctx, sessions, timeouts, only_replies, may_wrap, found))
		return SESSION_FOLLOWED;
	bucket = session_bucket(ctx, sessions);
	if (!bucket)
		return SESSION_ABSENT;
	return session_follow_record(ctx, sessions, bucket, timeouts, renewable, only_replies,
				     may_wrap, found)
		       ? SESSION_FOLLOWED
		       : SESSION_DECLINED;
}

/* Then rewrites it. */
tp_inline void session_rewrite_fast(struct tp_ctx *ctx, const struct session_fast *found)
{
	struct tp_headers *headers = tp_headers(ctx), plain = SESSION_FAST_HEADERS;
	struct tp_flow *flow = &headers->flow;
	const struct tp_flow *to = &found->to;

	plain.flow.protocol = flow->protocol;
	ctx->packet->arrived = (struct tp_flow){ { { flow->src.word[0] } },
						 { { flow->dst.word[0] } },
						 { flow->word } };
	flow->src.word[0] = to->src.word[0];
	flow->dst.word[0] = to->dst.word[0];
	flow->word = to->word;
	headers->flags = found->flags;
	tp_rewrite_ports(ctx, &plain, to->word, tp_rewrite_addresses(ctx, &plain, to), ~0u);
}
