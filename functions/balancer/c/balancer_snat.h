/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Source translation. A port is taken if a session has the reverse key that it would give, so each
 * backend has all ports of each source to itself, and the table's locks settle every race.
 *
 * While ports are free, a flow gets one at random. After that a clock hand goes round the pool, and
 * takes the port of each session that is not assured. So a handshake keeps its port for a whole
 * round, even where a flood makes a round much shorter than the second by which sessions age.
 */
#pragma once

#include "balancer_dsr.h"
#include "conntrack/session_ports.h"

/* A search takes these steps in turn. With 9 ports in 10 assured, one in 4500 gets to the last. */
enum port_step {
	PORT_IF_FREE = 0,
	PORT_AT_HAND = PORT_IF_FREE + 16,
	PORT_ANYWHERE = PORT_AT_HAND + 48, /* the hand may be in a run of assured sessions */
	PORT_IN_RESERVE = PORT_ANYWHERE + 16,
	PORT_TRIES = PORT_IN_RESERVE + 16,
};

/* Each probe misses the cache twice, and under a flood none finds a free port. */
#define PROBES_WHEN_FULL 1

/*
 * A backend that holds a handshake at a port, as in its SYN queue, answers no other SYN there. It
 * shows that by speaking late or out of turn, and a search then passes over the port for a while.
 */
#define LATE_TICKS 2
/* Linux sends a SYN-ACK again after 1 s and 3 s, and under a flood gives up after 7 s. */
#define HELD_TICKS 24
#define HELD_STEPS (PORT_IN_RESERVE - 8)
/*
 * One that is silent may hold one too. But a search passes over only a few of those, or lost
 * SYNs would come to have every port.
 */
#define MOST_SILENT 3

/* The reserve is small, as it shortens the hand's round. */
#define PORT_PERIOD 128

/* A pool is a source, a backend and a protocol. It finds its hand by a hash. */
TP_ARRAY(port_hands, struct balancer_hand);
TP_ARRAY(sources, struct balancer_source);

/* Hides the draft's client behind one of the service's sources. */
tp_inline void choose_source(struct tp_ctx *ctx, const struct balancer_service *service, u32 hash)
{
	const struct balancer_source *source =
		sources_at(ctx, service->first_source + ((u64)hash * service->sources >> 32));

	if (source)
		session_set_source(&tp_scratch(ctx)->session.insert.draft, source->value);
}

/* Puts the hash of the draft's pool into the scratch. */
tp_inline int hash_pool_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);

	if (!uses(ctx, BALANCER_SNAT))
		return 0;
	session_set_source_port(&s->session.insert.draft, 0);
	s->session.other = tp_table_key(ctx, &sessions.table, &s->session.insert.draft, 1);
	s->pool = tp_hash_flow(&tp_settings(ctx)->pool_seed, &s->session.other);
	return 0;
}
TP_COLD(hash_pool, hash_pool_body);

tp_inline struct balancer_hand *hand_of_pool(struct tp_ctx *ctx)
{
	return port_hands_at(ctx, tp_hash_range(tp_scratch(ctx)->pool, BALANCER_PORT_HANDS));
}

/* Gives 1, as a search that ends with a port does. */
tp_inline int note_search_body(struct tp_ctx *ctx, u64 last_step)
{
	struct balancer_hand *hand = hand_of_pool(ctx);
	u64 is_full = last_step >= PORT_AT_HAND;

	if (hand && tp_load(&hand->is_full) != is_full)
		tp_store(&hand->is_full, is_full);
	return true;
}
TP_COLD(note_search, note_search_body);

/* The client chooses a pair of the reserve, and the service one of the two. */
tp_inline u32 reserved_port(struct tp_ctx *ctx, u32 port)
{
	const struct tp_record *draft = &tp_scratch(ctx)->session.insert.draft;
	const struct tp_seed *seed = &tp_settings(ctx)->pool_seed;

	return session_reserved_pair(port, PORT_PERIOD, session_client_of(seed, draft)) +
	       session_member(session_service_of(seed, draft), port / PORT_PERIOD) % 2;
}

/* Gives the draft a port for one step of a search, or gives 0 if that one is not open to it. */
tp_inline int offer_port_body(struct tp_ctx *ctx, u64 step)
{
	const struct balancer_settings *settings = tp_settings(ctx);
	struct scratch *s = tp_scratch(ctx);
	u32 port = tp_hash_range((s->dice + step) * 0x9e3779b97f4a7c15, settings->ports);
	struct balancer_hand *hand = hand_of_pool(ctx);

	if (!uses(ctx, BALANCER_SNAT) || !settings->ports || !hand)
		return false;
	if (step >= PROBES_WHEN_FULL && step < PORT_AT_HAND && tp_load(&hand->is_full))
		return false;
	if (step >= PORT_AT_HAND && step < PORT_ANYWHERE)
		port = ((u32)s->pool + tp_fetch_add(&hand->next, 1)) % settings->ports;
	if (step >= PORT_IN_RESERVE)
		port = reserved_port(ctx, port);
	if (port >= settings->ports ||
	    (session_port_is_reserved(port, PORT_PERIOD) && port != reserved_port(ctx, port)))
		return false;
	session_set_source_port(&s->session.insert.draft, tp_be16(settings->first_port + port));
	s->session.other = tp_table_key(ctx, &sessions.table, &s->session.insert.draft, 1);
	return true;
}
TP_COLD(offer_port, offer_port_body);

/* For the SYN that has opened the session in `hit`, and for each reply until that is assured. */
tp_inline int note_handshake_body(struct tp_ctx *ctx, u64 is_first)
{
	struct tcp_sequences *known = sessions_tcp_at(ctx, tp_scratch(ctx)->session.hit.index);
	u16 tick;

	if (!uses(ctx, BALANCER_SNAT) || !known || tp_flow(ctx)->protocol != TP_TCP)
		return 0;
	tick = tp_now_ns(ctx) >> TCP_TICK_SHIFT;
	if (!is_first) {
		if ((u16)(tick - known->claimed_at) < LATE_TICKS &&
		    !(known->claim_kind & TCP_CLAIM_BY << 1))
			return 0;
		known->history |= TCP_HELD;
	}
	known->claimed_at = tick;
	return 0;
}
TP_COLD(note_handshake, note_handshake_body);

/* Whether the backend holds a handshake at the port of the session in `hit`. */
tp_inline bool is_held(struct tp_ctx *ctx)
{
	const struct tcp_sequences *known =
		sessions_tcp_at(ctx, tp_scratch(ctx)->session.hit.index);

	return known && known->history & TCP_HELD &&
	       (u16)((tp_now_ns(ctx) >> TCP_TICK_SHIFT) - known->claimed_at) < HELD_TICKS;
}

/* Gives 1 if the session in `hit` is to give its port up at this step of a search. */
tp_inline int gives_way_body(struct tp_ctx *ctx, u64 step)
{
	u32 state = tp_control_state(tp_scratch(ctx)->session.hit.record.control);

	if (!uses(ctx, BALANCER_SNAT) || state & SESSION_ASSURED)
		return false;
	if (tp_flow(ctx)->protocol != TP_TCP || state & SESSION_CLOSED || step >= HELD_STEPS)
		return true;
	return !is_held(ctx) && (state || tp_scratch(ctx)->silent++ >= MOST_SILENT);
}
TP_COLD(gives_way, gives_way_body);

/* Gives 1 if the draft now has a port that was free a moment ago. */
tp_inline int find_port_body(struct tp_ctx *ctx, u64 seed)
{
	if (!uses(ctx, BALANCER_SNAT) || !tp_settings(ctx)->ports)
		return false;
	tp_scratch(ctx)->dice = seed;
	tp_scratch(ctx)->silent = 0;
	hash_pool(ctx, 0);
#pragma nounroll
	for (u64 step = 0; step < PORT_TRIES; step++) {
		if (offer_port(ctx, step) != true)
			continue;
		if (!look_up(ctx, 0))
			return note_search(ctx, step);
		if (step >= PORT_AT_HAND && gives_way(ctx, step) == true &&
		    sessions.remove(ctx, 0) == true) {
			tp_count(ctx, PORTS_RECLAIMED);
			return note_search(ctx, step);
		}
	}
	return false;
}
TP_COLD(find_port, find_port_body);
