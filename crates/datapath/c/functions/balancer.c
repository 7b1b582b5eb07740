/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* A load balancer that translates a service's address into a backend's, and back for replies. */
#include <twinpath/parse.h>
#include <twinpath/rewrite.h>

#include "balancer_layout.h"
#include "session.h"

#define OPEN_TRIES 8
#define CONTENDED_TRIES 3
#define LOWEST_MAPPED_PORT 1024

enum {
	NO_BACKEND,
	TABLE_FULL,
	TABLE_CONTENDED,
	NO_FREE_PORT,
	SESSIONS_OPENED,
	PORTS_MAPPED,
	ERRORS_TRANSLATED,
	STRAY_FRAGMENTS,
};

TP_COUNTERS([NO_BACKEND] = TP_DROPS("no_backend"), [TABLE_FULL] = TP_DROPS("table_full"),
	    [TABLE_CONTENDED] = TP_DROPS("table_contended"),
	    [NO_FREE_PORT] = TP_DROPS("no_free_port"),
	    [SESSIONS_OPENED] = TP_COUNTS("sessions_opened"),
	    [PORTS_MAPPED] = TP_COUNTS("client_ports_changed"),
	    [ERRORS_TRANSLATED] = TP_COUNTS("icmp_errors_translated"),
	    [STRAY_FRAGMENTS] = TP_COUNTS("fragments_without_first"));

struct scratch {
	struct tp_place place;
	struct tp_hit hit;
	struct tp_flow other; /* the reverse key of a new session, or the key of a quoted packet */
	union {
		struct tp_insert insert;
		struct tp_headers quoted;
	};
};

TP_SCRATCH(struct scratch);
TP_SETTINGS(struct balancer_settings);
TP_TABLE(sessions, 2, session_key);
TP_ARRAY(services, struct balancer_service);
TP_ARRAY(maglev, struct balancer_choices);
TP_ARRAY(backends, struct balancer_backend);

tp_inline bool has_session(const struct tp_flow *flow)
{
	return flow->known && (flow->protocol == TP_TCP || flow->protocol == TP_UDP);
}

tp_inline const struct balancer_service *find_service(struct tp_ctx *ctx,
						      const struct tp_flow *flow)
{
	const struct balancer_settings *settings = tp_settings(ctx);
	struct tp_flow key = { .dst = flow->dst, .word = flow->word >> 16 << 16 };
	u32 slot =
		tp_hash_range(tp_hash_flow(&settings->service_seed, &key), settings->service_slots);

#pragma nounroll
	for (u32 i = 0; i < BALANCER_SERVICE_PROBES; i++) {
		const struct balancer_service *service = services_at(ctx, slot + i);

		if (!service || !service->key.word)
			break;
		if (service->key.word == key.word && tp_addr_equal(&service->key.dst, &key.dst))
			return service;
	}
	return NULL;
}

tp_inline const struct balancer_backend *
choose_backend(struct tp_ctx *ctx, const struct balancer_service *service, u64 hash)
{
	u32 at = service->maglev + tp_hash_range(hash, BALANCER_MAGLEV_SIZE);
	const struct balancer_choices *choices;

	if (service->maglev == BALANCER_NO_BACKENDS)
		return NULL;
	choices = maglev_at(ctx, at / 4);
	return choices ? backends_at(ctx, service->first_backend + choices->backend[at % 4]) : NULL;
}

tp_inline int insert_session_body(struct tp_ctx *ctx, u64 unused)
{
	return tp_table_insert(ctx, &sessions, &tp_scratch(ctx)->insert);
}
TP_COLD(insert_session, insert_session_body);

/* Opens a session with the backend in `other`, and leaves it in `hit`. Gives a verdict. */
tp_inline enum tp_verdict open_session(struct tp_ctx *ctx, u32 hash, u32 now)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_flow *flow = tp_flow(ctx);
	u32 state = session_next_state(0, 0, flow->protocol, session_tcp_flags(ctx));

	session_draft(&s->insert.draft, flow, &s->other, state,
		      session_expiry(&tp_settings(ctx)->timeouts, state, flow->protocol, now));
	s->insert.now = now;
	s->hit.side = 0;
#pragma nounroll
	for (u32 i = 0; i < OPEN_TRIES; i++) {
		u64 *ports = &s->insert.draft.word[SESSION_PORTS];
		int result = insert_session(ctx, 0);

		if (result == TP_INSERTED) {
			s->hit.record = s->insert.draft;
			tp_count(ctx, SESSIONS_OPENED);
			if (*ports >> 48 != flow->sport_be)
				tp_count(ctx, PORTS_MAPPED);
			return TP_NEXT;
		}
		if (result == TP_EXISTS) {
			/* Another lane was quicker, and the insert has read its session. */
			s->hit = s->insert.other;
			return TP_NEXT;
		}
		if (result == TP_CONTENDED && i < CONTENDED_TRIES - 1)
			continue;
		if (result != TP_CLASH)
			return tp_drop(ctx, result == TP_FULL ? TABLE_FULL : TABLE_CONTENDED);
		/* This client port reaches this backend through another service already, and the
		 * backend could not tell the two apart. Show it another port. */
		hash = hash * 0x9e3779b1 + 1;
		*ports = (*ports << 16 >> 16) |
			 (u64)tp_be16(LOWEST_MAPPED_PORT +
				      ((hash >> 16) * (0x10000 - LOWEST_MAPPED_PORT) >> 16))
				 << 48;
	}
	return tp_drop(ctx, NO_FREE_PORT);
}

tp_inline void translate(struct tp_ctx *ctx)
{
	struct tp_flow to = session_translation(&tp_scratch(ctx)->hit);

	tp_rewrite(ctx, &to);
}

/* A packet without a session. One in the middle of a connection gets its old backend by Maglev. */
tp_inline int first_packet_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_flow *flow = tp_flow(ctx);
	const struct balancer_service *service = find_service(ctx, flow);
	const struct balancer_backend *backend;
	struct scratch *s = tp_scratch(ctx);
	u64 hash;

	if (!service)
		return TP_NEXT;
	hash = tp_hash_flow(&tp_settings(ctx)->maglev_seed, flow);
	backend = choose_backend(ctx, service, hash);
	if (!backend)
		return tp_drop(ctx, NO_BACKEND);
	s->other.src = backend->address;
	s->other.word = backend->port_be | (u32)flow->sport_be << 16;
	if (open_session(ctx, hash, tp_now_seconds(ctx)) == TP_DROP)
		return TP_DROP;
	tp_barrier();
	translate(ctx);
	return TP_NEXT;
}
TP_COLD(first_packet, first_packet_body);

tp_inline int forget_session_body(struct tp_ctx *ctx, u64 unused)
{
	return tp_table_remove(ctx, &sessions, &tp_scratch(ctx)->hit);
}
TP_COLD(forget_session, forget_session_body);

/* An error goes to the sender of the packet that it quotes, which is a reply to some side. */
tp_inline int icmp_error_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	struct scratch *s = tp_scratch(ctx);
	struct tp_headers *quoted = &s->quoted;

	if (tp_parse_ip(ctx, quoted, headers->flow.family, headers->l4 + sizeof(struct tp_icmp),
			TP_NO_LIMIT))
		return 0;
	tp_barrier();
	if (!has_session(&quoted->flow) || quoted->l4 + sizeof(struct tp_udp) > headers->end ||
	    !tp_addr_equal(&quoted->flow.src, &headers->flow.dst))
		return 0;
	s->other = tp_flow_reverse(&quoted->flow);
	tp_table_place(ctx, &sessions, &s->other, &s->place);
	if (!tp_table_get(ctx, &sessions, &s->other, &s->place, tp_now_seconds(ctx), &s->hit))
		return 0;
	tp_barrier();
	s->other = session_key(&s->hit.record, !s->hit.side);
	tp_barrier();
	tp_rewrite_icmp_error(ctx, quoted, &s->other);
	tp_count(ctx, ERRORS_TRANSLATED);
	return 0;
}
TP_COLD(icmp_error, icmp_error_body);

/* Translates a packet by its session. False if it has none. */
tp_inline bool follow_session(struct tp_ctx *ctx)
{
	struct scratch *s = tp_scratch(ctx);
	u32 now = tp_now_seconds(ctx);
	u8 tcp_flags;

	if (!tp_table_get(ctx, &sessions, tp_flow(ctx), &s->place, now, &s->hit))
		return false;
	tcp_flags = session_tcp_flags(ctx);
	/* A SYN in a connection that is closing begins a new one, with a new choice. */
	if (tp_unlikely((tcp_flags & (TP_TCP_SYN | TP_TCP_ACK)) == TP_TCP_SYN) && !s->hit.side &&
	    tp_control_state(s->hit.record.control) & SESSION_CLOSED) {
		forget_session(ctx, 0);
		return false;
	}
	session_touch(ctx, &sessions, &tp_settings(ctx)->timeouts, &s->hit, tcp_flags, now);
	tp_barrier();
	translate(ctx);
	return true;
}

tp_inline void balancer_find(struct tp_ctx *ctx)
{
	struct tp_place *place = &tp_scratch(ctx)->place;

	if (!has_session(tp_flow(ctx)))
		return;
	tp_table_place(ctx, &sessions, tp_flow(ctx), place);
	tp_table_prefetch_bucket(ctx, &sessions, place);
}

tp_inline void balancer_ahead(struct tp_ctx *ctx, u32 round)
{
	if (has_session(tp_flow(ctx)))
		tp_table_prefetch_record(ctx, &sessions, &tp_scratch(ctx)->place);
}

tp_inline enum tp_verdict balancer_act(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);
	struct scratch *s = tp_scratch(ctx);

	if (tp_unlikely(!has_session(flow))) {
		if (!(tp_headers(ctx)->flags & TP_LATER_FRAGMENT)) {
			if (tp_is_icmp_error(flow))
				icmp_error(ctx, 0);
		} else if (flow->protocol == TP_TCP || flow->protocol == TP_UDP) {
			tp_count(ctx, STRAY_FRAGMENTS);
		}
		return TP_NEXT;
	}
	if (tp_table_may_hold(ctx, &sessions, &s->place) && follow_session(ctx))
		return TP_NEXT;
	/* Traffic that is none of the balancer's is spared the call. */
	tp_barrier();
	if (!find_service(ctx, flow))
		return TP_NEXT;
	return first_packet(ctx, 0) == TP_NEXT ? TP_NEXT : TP_DROP;
}

TP_FUNCTION(.find = balancer_find, .ahead = balancer_ahead, .rounds = 1, .act = balancer_act);
