/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Makes mappings, and keeps each alive for as long as any of its sessions.
 *
 * Nothing is told when a record expires, so nothing that matters is counted. The cap is a range of
 * tickets, each of which expires with its mapping. A mapping does count its open connections, but
 * only to end early: one that falls silent leaves the count too high, and the mapping its full life.
 *
 * A mapping is assured from when a session of it is, until all are closed. Any other gives its
 * port or its record to a new one. Its sessions go on until the new owner has one with their peer.
 * A ticket is assured only while its mapping is, or hosts under their caps could fill its table.
 */
#pragma once

#include "nat_state.h"

#define NAT_TICKET_TRIES 64
/* Half of these look for a port of the inside port's parity: RFC 4787, REQ-4. */
#define NAT_PORT_TRIES 256
/* A search ends after this many mappings that could give way. At 3/4 full, one in 10,000 does. */
#define NAT_ENOUGH_PORTS 32
/* Those after NAT_PORT_TRIES aim at the reserve. */
#define NAT_RESERVE_TRIES 64
#define NAT_PORT_PERIOD 64
#define NAT_LEASE_TRIES 8
/* A new mapping or ticket lasts this long unless a session takes it, so none is ever undone. */
#define NAT_OFFER_SECONDS 2
/* The count is the state above SESSION_ASSURED. Once it is this high, it stays. */
#define NAT_MANY_USERS 7

enum nat_lease {
	NAT_JOIN,
	NAT_RENEW,
	NAT_LEAVE,
};

/* Changes the lease of the mapping or ticket in `hit`. `assured` is SESSION_ASSURED or zero. */
tp_inline void nat_change_lease(struct tp_ctx *ctx, const struct session_table *table, u64 change,
				u32 assured)
{
	struct scratch *s = tp_scratch(ctx);
	struct tp_hit *hit = &s->session.hit;

#pragma nounroll
	for (u32 i = 0; i < NAT_LEASE_TRIES; i++) {
		u32 users = tp_control_state(hit->record.control) >> 1;
		u32 was_assured = tp_control_state(hit->record.control) & SESSION_ASSURED;
		u32 expiry = tp_control_expiry(hit->record.control);

		if (users < NAT_MANY_USERS)
			users += (change == NAT_JOIN) - (change == NAT_LEAVE && users);
		if (s->until > expiry)
			expiry = s->until;
		if (change == NAT_LEAVE && !users) {
			expiry = s->until;
			was_assured = 0;
		}
		if (tp_table_touch(ctx, &table->table, hit, users << 1 | was_assured | assured,
				   expiry))
			return;
		tp_barrier();
	}
}

/* Tells the mapping of the session in `hit`, and its ticket, what has become of the session. */
tp_inline int nat_lease_body(struct tp_ctx *ctx, u64 change)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_record *record = &s->session.hit.record;
	u32 assured = tp_control_state(record->control) & SESSION_ASSURED;
	u16 port_be = session_source_port(record);

	s->until = tp_control_expiry(record->control) | tp_settings(ctx)->lease_mask;
	nat_ask_inside(ctx, tp_control_kind(record->control), record->word[SESSION_CLIENT],
		       record->word[SESSION_PORTS]);
	if (!nat_find_mapping(ctx) || session_source_port(record) != port_be)
		return 0;
	nat_change_lease(ctx, &mappings, change, assured);
	tp_barrier();
	if (!record->word[SESSION_NOTE])
		return 0;
	nat_ask_inside(ctx, 0, record->word[SESSION_CLIENT], record->word[SESSION_NOTE]);
	if (nat_find_ticket(ctx))
		nat_change_lease(ctx, &tickets, change, assured);
	return 0;
}
TP_COLD(nat_lease, nat_lease_body);

/* Whether session_touch() has assured, closed, reopened or prolonged a session. */
tp_inline bool nat_lease_is_due(struct tp_ctx *ctx, u64 before)
{
	u64 after = tp_scratch(ctx)->session.hit.record.control;
	u32 was = tp_control_state(before), is = tp_control_state(after);

	return before &&
	       (is & ~was & SESSION_ASSURED || session_is_closed(is) != session_is_closed(was) ||
		tp_control_expiry(after) >
			(tp_control_expiry(before) | tp_settings(ctx)->lease_mask));
}

/* An inside address always has the same outside one: RFC 4787, REQ-2. */
tp_inline u32 nat_paired_address(struct tp_ctx *ctx, u32 inside_be)
{
	const struct nat_address *paired =
		pool_at(ctx, tp_be32(inside_be) % tp_settings(ctx)->addresses);

	return paired ? paired->address_be : 0;
}

/* Nobody can foresee where a search goes (RFC 6056), and it goes elsewhere in each second. */
tp_inline void nat_begin_search(struct tp_ctx *ctx)
{
	const struct nat_settings *settings = tp_settings(ctx);
	struct scratch *s = tp_scratch(ctx);
	u64 hash = (tp_hash_flow(&settings->seed, &s->key) + s->now) * 0x9e3779b97f4a7c15;

	s->cursor = hash >> 36;
	s->stride = settings->strides[(hash >> 32) % NAT_STRIDES];
}

/* The search's next number below `count`. */
tp_inline u32 nat_search_on(struct tp_ctx *ctx, u32 count)
{
	struct scratch *s = tp_scratch(ctx);

	s->cursor += s->stride;
	return s->cursor % count;
}

/* This and nat_take_port() give NAT_NOT_OURS for a number that is taken. */
tp_inline int nat_try_ticket_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);
	enum tp_insert_result result;

	s->ticket = 1 + nat_search_on(ctx, tp_settings(ctx)->cap);
	nat_ask_inside(ctx, 0, s->key.src.word[0], s->ticket);
	if (nat_find_ticket(ctx))
		return NAT_NOT_OURS;
	nat_draft(ctx, &s->session.other, s->key.src.word[0], s->ticket, 0,
		  s->now + NAT_OFFER_SECONDS);
	result = session_open(ctx, &tickets);
	if (result == TP_FULL || result == TP_CONTENDED)
		return nat_no_room(ctx, result);
	return result == TP_INSERTED ? NAT_DONE : NAT_NOT_OURS;
}
TP_COLD(nat_try_ticket, nat_try_ticket_body);

/* Looks for the session whose replies `key` would get, if it left from this port. */
tp_inline bool nat_find_rival(struct tp_ctx *ctx, u32 address_be, u16 port_be)
{
	struct scratch *s = tp_scratch(ctx);

	s->session.other = tp_flow_reverse(&s->key);
	s->session.other.dst.word[0] = address_be;
	s->session.other.dport_be = port_be;
	return nat_find_session(ctx);
}

/* Maps the source of `key` to a port that was free a moment ago. */
tp_inline int nat_take_port_body(struct tp_ctx *ctx, u64 port_be)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_flow *key = &s->key;
	enum tp_insert_result result;

	nat_ask_inside(ctx, key->protocol, key->src.word[0], key->sport_be);
	nat_draft(ctx, &s->session.other, s->outside_be, port_be, 0, s->now + NAT_OFFER_SECONDS);
	s->session.insert.draft.word[SESSION_NOTE] = s->ticket;
	result = session_open(ctx, &mappings);
	if (result == TP_FULL || result == TP_CONTENDED)
		return nat_no_room(ctx, result);
	if (result == TP_INSERTED)
		tp_count(ctx, MAPPINGS_MADE);
	return result == TP_CLASH ? NAT_NOT_OURS : NAT_DONE;
}
TP_COLD(nat_take_port, nat_take_port_body);

/* Gives 1 if a port is free for `key`. Else it notes how readily its mapping would give way. */
tp_inline int nat_consider_port_body(struct tp_ctx *ctx, u64 port_be)
{
	const struct session_timeouts *timeouts = &tp_settings(ctx)->timeouts;
	struct scratch *s = tp_scratch(ctx);
	const struct tp_record *found = &s->session.hit.record;
	bool is_mapped, is_own;
	u32 age;

	nat_ask_outside(ctx, s->key.protocol, s->outside_be, port_be);
	if (nat_find_forward(ctx))
		return false;
	is_mapped = nat_find_mapping(ctx);
	if (is_mapped && tp_control_state(found->control) & SESSION_ASSURED)
		return false;
	is_own = found->word[SESSION_CLIENT] == s->key.src.word[0];
	age = session_age(timeouts, found->control, s->now);
	/* That session would end at once. It knows its age to the second, and if it has its answer. */
	if (nat_find_rival(ctx, s->outside_be, port_be)) {
		u32 state = tp_control_state(found->control);

		if (state & SESSION_ASSURED)
			return false;
		is_own = found->word[SESSION_CLIENT] == s->key.src.word[0];
		age = session_age(timeouts, found->control, s->now);
		if (s->key.protocol != TP_TCP && state & SESSION_REPLIED)
			age++;
	} else if (!is_mapped) {
		return true;
	}
	if (session_search_note(&s->session.search, age, is_own))
		s->best_port_be = port_be;
	return false;
}
TP_COLD(nat_consider_port, nat_consider_port_body);

/* The next port of a search, or zero if that one is not open to the source of `key`. */
tp_inline int nat_next_port_body(struct tp_ctx *ctx, u64 attempt)
{
	const struct nat_settings *settings = tp_settings(ctx);
	struct scratch *s = tp_scratch(ctx);
	u32 nth = nat_search_on(ctx, settings->ports);
	u32 own = session_reserved_pair(nth, NAT_PORT_PERIOD,
					tp_hash_word(settings->seed.key, s->key.src.word[0])) +
		  nth % 2;
	bool keeps_parity =
		attempt < NAT_PORT_TRIES / 2 && s->session.search.candidates < NAT_ENOUGH_PORTS / 2;
	u16 port;

	if (attempt >= NAT_PORT_TRIES)
		nth = own;
	port = settings->first_port + nth;
	if (nth >= settings->ports ||
	    (session_port_is_reserved(nth, NAT_PORT_PERIOD) && nth != own) ||
	    (keeps_parity && (port ^ tp_be16(s->key.sport_be)) & 1) ||
	    (s->is_shared && !nat_is_spare(ctx, port)))
		return 0;
	return tp_be16(port);
}
TP_COLD(nat_next_port, nat_next_port_body);

/* Ends the mapping that has the best port, and returns its ticket. Gives 1 if the port is free. */
tp_inline int nat_reclaim_port_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_record *found = &s->session.hit.record;

	tp_count(ctx, PORTS_RECLAIMED);
	nat_ask_outside(ctx, s->key.protocol, s->outside_be, s->best_port_be);
	if (!nat_find_mapping(ctx))
		return true;
	if (tp_control_state(found->control) & SESSION_ASSURED || mappings.remove(ctx, 0) != true)
		return false;
	nat_ask_inside(ctx, 0, found->word[SESSION_CLIENT], found->word[SESSION_NOTE]);
	if (found->word[SESSION_NOTE] && nat_find_ticket(ctx))
		tickets.remove(ctx, 0);
	return true;
}
TP_COLD(nat_reclaim_port, nat_reclaim_port_body);

/* A port for the source of `key` that has no mapping, or zero. */
tp_inline int nat_find_port_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);
	struct session_search *search = &s->session.search;

	*search = (struct session_search){};
#pragma nounroll
	for (u32 i = 0; i < NAT_PORT_TRIES + NAT_RESERVE_TRIES; i++) {
		int port_be = nat_next_port(ctx, i);

		if (port_be <= 0)
			continue;
		if (nat_consider_port(ctx, port_be) == true)
			return port_be;
		if (search->candidates >= NAT_ENOUGH_PORTS)
			break;
	}
	return session_search_may_evict(search) && nat_reclaim_port(ctx, 0) == true
		       ? s->best_port_be
		       : 0;
}
TP_COLD(nat_find_port, nat_find_port_body);

tp_inline enum nat_outcome nat_take_ticket(struct tp_ctx *ctx)
{
#pragma nounroll
	for (u32 i = 0; i < NAT_TICKET_TRIES; i++) {
		int outcome = nat_try_ticket(ctx, 0);

		if (outcome != NAT_NOT_OURS)
			return outcome;
	}
	return nat_drop(ctx, AT_CAP);
}

/* Makes a mapping for the source of `key`, and leaves it in `hit`. */
tp_inline int nat_map_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);

	s->ticket = 0;
	s->outside_be = nat_paired_address(ctx, s->key.src.word[0]);
	s->is_shared = nat_host_has(ctx, s->outside_be);
	nat_begin_search(ctx);
	if (tp_settings(ctx)->cap && nat_take_ticket(ctx) != NAT_DONE)
		return NAT_DROPPED;
#pragma nounroll
	for (u32 i = 0; i < SESSION_CONTENDED_TRIES; i++) {
		int port_be = nat_find_port(ctx, 0), outcome;

		if (port_be <= 0)
			break;
		outcome = nat_take_port(ctx, port_be);
		if (outcome != NAT_NOT_OURS)
			return outcome;
	}
	return nat_drop(ctx, NO_FREE_PORT);
}
TP_COLD(nat_map, nat_map_body);
