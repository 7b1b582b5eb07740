/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Makes mappings, and keeps each alive for as long as any of its sessions.
 *
 * Nothing is told when a record expires, so nothing that matters is counted. The cap is a range of
 * tickets, each of which expires with its mapping. A mapping does count its open connections, but
 * only to end early: one that falls silent leaves the count too high, and the mapping its full life.
 */
#pragma once

#include "nat_state.h"

#define NAT_TICKET_TRIES 64
/* Half of these look for a port of the inside port's parity: RFC 4787, REQ-4. */
#define NAT_PORT_TRIES 256
#define NAT_LEASE_TRIES 8
/* A new mapping or ticket lasts this long unless a session takes it, so none is ever undone. */
#define NAT_OFFER_SECONDS 2
/* The count is the state above SESSION_FIRM. Once it is this high, it stays. */
#define NAT_MANY_USERS 7

enum nat_lease {
	NAT_JOIN,
	NAT_RENEW,
	NAT_LEAVE,
};

/* Changes the lease of the mapping or ticket in `hit`. */
tp_inline void nat_change_lease(struct tp_ctx *ctx, const struct session_table *table, u64 change)
{
	struct scratch *s = tp_scratch(ctx);
	struct tp_hit *hit = &s->session.hit;

#pragma nounroll
	for (u32 i = 0; i < NAT_LEASE_TRIES; i++) {
		u32 users = tp_control_state(hit->record.control) >> 1;
		u32 expiry = tp_control_expiry(hit->record.control);

		if (users < NAT_MANY_USERS)
			users += (change == NAT_JOIN) - (change == NAT_LEAVE && users);
		if (s->until > expiry || (change == NAT_LEAVE && !users))
			expiry = s->until;
		if (tp_table_touch(ctx, &table->table, hit, users << 1 | SESSION_FIRM, expiry))
			return;
		tp_barrier();
	}
}

/* Tells the mapping of the session in `hit`, and its ticket, what has become of the session. */
tp_inline int nat_lease_body(struct tp_ctx *ctx, u64 change)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_record *record = &s->session.hit.record;

	s->until = tp_control_expiry(record->control) | tp_settings(ctx)->lease_mask;
	nat_ask_inside(ctx, tp_control_kind(record->control), record->word[SESSION_CLIENT],
		       record->word[SESSION_PORTS]);
	if (!nat_find_mapping(ctx))
		return 0;
	nat_change_lease(ctx, &mappings, change);
	tp_barrier();
	if (!record->word[SESSION_NOTE])
		return 0;
	nat_ask_inside(ctx, 0, record->word[SESSION_CLIENT], record->word[SESSION_NOTE]);
	if (nat_find_ticket(ctx))
		nat_change_lease(ctx, &tickets, change);
	return 0;
}
TP_COLD(nat_lease, nat_lease_body);

/* Whether session_touch() has changed a session so that its mapping must know. */
tp_inline bool nat_lease_is_due(struct tp_ctx *ctx, u64 before)
{
	return before && ((u32)before ^ (u32)tp_scratch(ctx)->session.hit.record.control) >
				 tp_settings(ctx)->lease_mask;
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

/* This and the next give NAT_NOT_OURS for a number that is taken. */
tp_inline int nat_try_ticket_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);
	enum tp_insert_result result;

	s->ticket = 1 + nat_search_on(ctx, tp_settings(ctx)->cap);
	nat_ask_inside(ctx, 0, s->key.src.word[0], s->ticket);
	if (nat_find_ticket(ctx))
		return NAT_NOT_OURS;
	nat_draft(ctx, &s->session.other, s->key.src.word[0], s->ticket, SESSION_FIRM,
		  s->now + NAT_OFFER_SECONDS);
	result = session_open(ctx, &tickets);
	if (result == TP_FULL || result == TP_CONTENDED)
		return nat_no_room(ctx, result);
	return result == TP_INSERTED ? NAT_DONE : NAT_NOT_OURS;
}
TP_COLD(nat_try_ticket, nat_try_ticket_body);

tp_inline int nat_try_port_body(struct tp_ctx *ctx, u64 attempt)
{
	const struct nat_settings *settings = tp_settings(ctx);
	u16 port = settings->first_port + nat_search_on(ctx, settings->ports);
	struct scratch *s = tp_scratch(ctx);
	const struct tp_flow *key = &s->key;
	enum tp_insert_result result;

	if ((attempt < NAT_PORT_TRIES / 2 && (port ^ tp_be16(key->sport_be)) & 1) ||
	    (s->is_shared && !nat_is_spare(ctx, port)))
		return NAT_NOT_OURS;
	nat_ask_outside(ctx, key->protocol, s->outside_be, tp_be16(port));
	if (nat_find_mapping(ctx) || nat_find_forward(ctx))
		return NAT_NOT_OURS;
	nat_ask_inside(ctx, key->protocol, key->src.word[0], key->sport_be);
	nat_draft(ctx, &s->session.other, s->outside_be, tp_be16(port), SESSION_FIRM,
		  s->now + NAT_OFFER_SECONDS);
	s->session.insert.draft.word[SESSION_NOTE] = s->ticket;
	result = session_open(ctx, &mappings);
	if (result == TP_FULL || result == TP_CONTENDED)
		return nat_no_room(ctx, result);
	if (result == TP_INSERTED)
		tp_count(ctx, MAPPINGS_MADE);
	return result == TP_CLASH ? NAT_NOT_OURS : NAT_DONE;
}
TP_COLD(nat_try_port, nat_try_port_body);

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
	for (u32 i = 0; i < NAT_PORT_TRIES; i++) {
		int outcome = nat_try_port(ctx, i);

		if (outcome != NAT_NOT_OURS)
			return outcome;
	}
	return nat_drop(ctx, NO_FREE_PORT);
}
TP_COLD(nat_map, nat_map_body);
