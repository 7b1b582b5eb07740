/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A load balancer. It translates a service's address into a backend's, and back for replies; it may
 * translate the client's too, or wrap packets and leave them as they are.
 */
#include "balancer_cap.h"
#include "balancer_displaced.h"
#include "balancer_shared.h"
#include "balancer_snat.h"
#include "balancer_visit.h"

#define OPEN_TRIES 8
#define LOWEST_MAPPED_PORT 1024
#define NO_SESSION (-1)

/* Shows the backend another port as the client's. Gives the hash for the next try. */
tp_inline u32 map_port(struct tp_record *draft, u32 hash)
{
	hash = hash * 0x9e3779b1 + 1;
	session_set_source_port(draft,
				tp_be16(LOWEST_MAPPED_PORT +
					((hash >> 16) * (0x10000 - LOWEST_MAPPED_PORT) >> 16)));
	return hash;
}

/* Opens the session that is drafted, and leaves it in `hit`. Gives a verdict. */
tp_inline enum tp_verdict open_session(struct tp_ctx *ctx, u32 hash)
{
	struct session_work *work = &tp_scratch(ctx)->session;
	struct tp_record *draft = &work->insert.draft;

#pragma nounroll
	for (u32 i = 0; i < OPEN_TRIES; i++) {
		bool hidden = uses(ctx, BALANCER_SNAT) &&
			      tp_control_kind(draft->control) & SESSION_OWN_SOURCE;
		enum tp_insert_result result;

		/* The place is a keyed hash of the last key, so nobody can foretell the port. */
		if (hidden &&
		    find_port(ctx, (u64)work->place.bucket << 32 | work->place.tag) != true)
			break;
		result = session_open(ctx, &sessions);
		if (result == TP_INSERTED) {
			session_opened(ctx);
			if (hidden)
				note_handshake(ctx, true);
			if (uses(ctx, BALANCER_CAPPED) && tp_scratch(ctx)->cap &&
			    take_slot(ctx, 0) != true)
				return tp_drop(ctx, AT_CAP);
			tp_count(ctx, SESSIONS_OPENED);
			if (!(tp_control_kind(draft->control) & SESSION_OWN_SOURCE) &&
			    !is_direct(ctx, draft) &&
			    session_source_port(draft) != tp_flow(ctx)->sport_be)
				tp_count(ctx, PORTS_MAPPED);
			return TP_NEXT;
		}
		if (result == TP_EXISTS)
			return TP_NEXT;
		/* A forger can fill the table with these, and Maglev finds the backend without. */
		if (result == TP_FULL && is_direct(ctx, draft)) {
			work->hit.record = *draft;
			tp_count(ctx, WRAPPED_UNTRACKED);
			return TP_NEXT;
		}
		if (result != TP_CLASH)
			return tp_drop(ctx, result == TP_FULL ? TABLE_FULL : TABLE_CONTENDED);
		/* This client port reaches this backend through another service already, and the
		 * backend could not tell the two apart. Show it another port. */
		hash = map_port(draft, hash);
	}
	return tp_drop(ctx, NO_FREE_PORT);
}

tp_inline void note_reply(struct tp_ctx *ctx, const struct session_table *table)
{
	const struct tp_hit *hit = &table->work(ctx)->hit;

	if (uses(ctx, BALANCER_SNAT) && hit->side &&
	    !(tp_control_state(hit->record.control) & SESSION_ASSURED))
		note_handshake(ctx, false);
}

tp_inline void translate(struct tp_ctx *ctx, const struct session_table *table)
{
	struct tp_flow to = session_translation(ctx, table);

	tp_rewrite(ctx, &to);
	if (table->work(ctx)->hit.side)
		tp_headers(ctx)->flags |= TP_REPLY;
	note_reply(ctx, table);
}

/* Gives 1 if it has chosen a backend, and drafted a session with it. */
tp_inline int draft_session_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_flow *flow = tp_flow(ctx);
	const struct balancer_service *service = find_service(ctx, flow);
	struct session_work *work = &tp_scratch(ctx)->session;
	const struct balancer_backend *backend;
	u64 hash;

	if (!service)
		return false;
	hash = choice_hash(ctx, service, flow);
	backend = choose_backend(ctx, service, hash);
	if (!backend)
		return false;
	work->other.src = backend->address;
	work->other.word = backend->port_be | (u32)flow->sport_be << 16;
	tp_scratch(ctx)->hash = hash;
	tp_scratch(ctx)->first_slot = service->first_slot;
	tp_scratch(ctx)->cap = service->cap;
	session_begin(ctx, &sessions, flow, &tp_settings(ctx)->timeouts, 0);
	if (uses(ctx, BALANCER_SNAT) && service->flags & BALANCER_SNAT)
		choose_source(ctx, service, hash);
	else if (backend->port_be && !uses(ctx, BALANCER_SHARED) && is_visiting(ctx))
		map_port(&work->insert.draft, ~hash ^ flow->word);
	return true;
}
TP_COLD(draft_session, draft_session_body);

/*
 * A service's packet without a session. One in the middle of a connection gets its old backend by
 * Maglev. Or a visit, whose session `is_drafted`.
 */
tp_inline int first_packet_body(struct tp_ctx *ctx, u64 is_drafted)
{
	struct scratch *s = tp_scratch(ctx);

	if (!is_drafted && draft_session(ctx, 0) != true)
		return tp_drop(ctx, NO_BACKEND);
	/* With affinity the hash is the same for all of a client's flows. */
	if (open_session(ctx, s->hash ^ tp_flow(ctx)->word) == TP_DROP)
		return TP_DROP;
	tp_barrier();
	if (is_direct(ctx, &s->session.hit.record))
		return wrap_apart(ctx, 0);
	translate(ctx, &sessions);
	return TP_NEXT;
}
TP_COLD(first_packet, first_packet_body);

tp_inline int parse_quote_body(struct tp_ctx *ctx, u64 unused)
{
	return session_parse_quote(ctx, &tp_scratch(ctx)->session);
}
TP_COLD(parse_quote, parse_quote_body);

tp_inline int translate_error_body(struct tp_ctx *ctx, u64 unused)
{
	session_translate_error(ctx, &sessions);
	return 0;
}
TP_COLD(translate_error, translate_error_body);

/* Its steps are functions of their own, as a chain of calls has 512 bytes of stack in all. */
tp_inline int icmp_error_body(struct tp_ctx *ctx, u64 only_to_client)
{
	struct session_work *work = &tp_scratch(ctx)->session;

	if (parse_quote(ctx, 0) != true)
		return TP_NEXT;
	if (look_up(ctx, 0) != true)
		return only_to_client ? TP_NEXT : stray_error(ctx);
	if (only_to_client && !work->hit.side)
		return TP_NEXT;
	if (!is_direct(ctx, &work->hit.record))
		translate_error(ctx, 0);
	else if (work->hit.side)
		return TP_NEXT;
	else if (wrap_apart(ctx, 0) != TP_NEXT)
		return TP_DROP;
	tp_count(ctx, ERRORS_TRANSLATED);
	return TP_NEXT;
}
TP_COLD(icmp_error, icmp_error_body);

/* What the short cut has declined. Gives a verdict, or NO_SESSION. */
tp_inline int follow_body(struct tp_ctx *ctx, u64 unused)
{
	u64 before = 0;

	if (!session_follow(ctx, &sessions, tp_flow(ctx), &tp_settings(ctx)->timeouts, &before)) {
		if (uses(ctx, BALANCER_DSR) && before == SESSION_SUPERSEDED)
			displace(ctx, 0);
		return NO_SESSION;
	}
	if (is_direct(ctx, &tp_scratch(ctx)->session.hit.record))
		return follow_direct(ctx);
	translate(ctx, &sessions);
	return TP_NEXT;
}
TP_COLD(follow, follow_body);

tp_inline bool may_be_for_service(struct tp_ctx *ctx)
{
	return tp_filter_may_hold(&tp_settings(ctx)->addresses,
				  tp_fold_address(&tp_flow(ctx)->dst));
}

/* Tells the egress stage of a packet for a service's address that no service takes. */
tp_inline int mark_unserved_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_flow key = { .dst = headers->flow.dst,
			       .word = tp_flow_word(0, BALANCER_ANY_PROTOCOL, headers->flow.family,
						    0, true) };

	if (!(headers->flags & TP_REWRITTEN) && find_entry(ctx, &key))
		headers->flags |= TP_UNSERVED;
	return 0;
}
TP_COLD(mark_unserved, mark_unserved_body);

tp_inline void balancer_find(struct tp_ctx *ctx)
{
	if (session_has_ports(tp_flow(ctx)))
		session_prepare(ctx, &sessions, tp_flow(ctx));
}

tp_inline void balancer_ahead(struct tp_ctx *ctx, u32 round)
{
	if (session_has_ports(tp_flow(ctx)))
		session_prefetch(ctx, &sessions);
}

tp_inline enum tp_verdict balancer_act(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);
	struct session_fast local = {}, *fast;
	enum session_outcome outcome;

	if (tp_unlikely(!session_has_ports(flow))) {
		if (!(tp_headers(ctx)->flags & TP_LATER_FRAGMENT)) {
			if (tp_is_icmp_error(flow) && icmp_error(ctx, false) == TP_DROP)
				return TP_DROP;
		} else if (flow->protocol == TP_TCP || flow->protocol == TP_UDP) {
			tp_count(ctx, STRAY_FRAGMENTS);
		}
		if (flow->family && may_be_for_service(ctx))
			mark_unserved(ctx, 0);
		return TP_NEXT;
	}
	if (may_be_displaced(ctx) && follow_displaced(ctx, 0) == true)
		return wrap_apart(ctx, 0) == TP_NEXT ? TP_NEXT : TP_DROP;
	/* Unless the short cut checks a segment, there is no reply to note. */
	if (uses(ctx, BALANCER_SNAT))
		tp_scratch(ctx)->session.hit.side = 0;
	fast = session_fast_room(ctx, &sessions, &local);
	outcome = session_follow_fast(ctx, &sessions, &tp_settings(ctx)->timeouts, TP_FOREVER,
				      false, uses(ctx, BALANCER_DSR), fast);
	if (outcome == SESSION_FOLLOWED) {
		if (uses(ctx, BALANCER_DSR) && !fast->to.dport_be)
			return wrap_fast(ctx, fast->to.dst.word[0]);
		session_rewrite_fast(ctx, fast);
		note_reply(ctx, &sessions);
		return TP_NEXT;
	}
	if (outcome == SESSION_DECLINED) {
		int verdict = follow(ctx, 0);

		if (verdict != NO_SESSION)
			return verdict == TP_NEXT ? TP_NEXT : TP_DROP;
	}
	/* Traffic that is none of the balancer's is spared the call. */
	tp_barrier();
	if (may_be_for_service(ctx)) {
		if (find_service(ctx, flow))
			return first_packet(ctx, false) == TP_NEXT ? TP_NEXT : TP_DROP;
		mark_unserved(ctx, 0);
	}
	if (may_be_visit(ctx) && follow_visit(ctx, 0) == true)
		return first_packet(ctx, true) == TP_NEXT ? TP_NEXT : TP_DROP;
	if (uses(ctx, BALANCER_SHARED))
		translate_stray_reply(ctx, 0);
	mark_lookalike(ctx);
	return TP_NEXT;
}

/* Replies that no chain has met. */
tp_inline enum tp_verdict balancer_outbound(struct tp_ctx *ctx)
{
	const struct tp_hit *hit = &tp_scratch(ctx)->session.hit;
	const struct tp_flow *flow = tp_flow(ctx);

	if (tp_headers(ctx)->flags & TP_REWRITTEN)
		return TP_NEXT;
	if (session_has_ports(flow)) {
		session_prepare(ctx, &sessions, flow);
		if (session_follow(ctx, &sessions, flow, &tp_settings(ctx)->timeouts, NULL)) {
			if (hit->side && !is_direct(ctx, &hit->record))
				translate(ctx, &sessions);
		} else if (uses(ctx, BALANCER_SHARED)) {
			translate_stray_reply(ctx, 0);
		}
	} else if (tp_is_icmp_error(flow)) {
		icmp_error(ctx, true);
	}
	return TP_NEXT;
}

TP_FUNCTION(.find = balancer_find, .ahead = balancer_ahead, .rounds = 1, .act = balancer_act,
	    .outbound = balancer_outbound);
