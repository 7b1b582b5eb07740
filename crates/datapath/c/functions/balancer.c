/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* A load balancer that translates a service's address into a backend's, and back for replies. */
#include "balancer_layout.h"
#include "session.h"

#define OPEN_TRIES 8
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
	struct session_work session;
};

TP_SCRATCH(struct scratch);
TP_SETTINGS(struct balancer_settings);
SESSION_TABLE(sessions, session_key_narrow);
TP_ARRAY(services, struct balancer_service);
TP_ARRAY(maglev, struct balancer_choices);
TP_ARRAY(backends, struct balancer_backend);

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

/* Opens a session with the backend in `other`, and leaves it in `hit`. Gives a verdict. */
tp_inline enum tp_verdict open_session(struct tp_ctx *ctx, u32 hash)
{
	struct tp_record *draft = &tp_scratch(ctx)->session.insert.draft;
	const struct tp_flow *flow = tp_flow(ctx);

	session_begin(ctx, &sessions, flow, &tp_settings(ctx)->timeouts, 0);
#pragma nounroll
	for (u32 i = 0; i < OPEN_TRIES; i++) {
		enum tp_insert_result result = session_open(ctx, &sessions);

		if (result == TP_INSERTED) {
			tp_count(ctx, SESSIONS_OPENED);
			if (session_source_port(draft) != flow->sport_be)
				tp_count(ctx, PORTS_MAPPED);
			return TP_NEXT;
		}
		if (result == TP_EXISTS)
			return TP_NEXT;
		if (result != TP_CLASH)
			return tp_drop(ctx, result == TP_FULL ? TABLE_FULL : TABLE_CONTENDED);
		/* This client port reaches this backend through another service already, and the
		 * backend could not tell the two apart. Show it another port. */
		hash = hash * 0x9e3779b1 + 1;
		session_set_source_port(
			draft, tp_be16(LOWEST_MAPPED_PORT +
				       ((hash >> 16) * (0x10000 - LOWEST_MAPPED_PORT) >> 16)));
	}
	return tp_drop(ctx, NO_FREE_PORT);
}

tp_inline void translate(struct tp_ctx *ctx)
{
	struct tp_flow to = session_translation(ctx, &sessions);

	tp_rewrite(ctx, &to);
}

/* A packet without a session. One in the middle of a connection gets its old backend by Maglev. */
tp_inline int first_packet_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_flow *flow = tp_flow(ctx);
	const struct balancer_service *service = find_service(ctx, flow);
	const struct balancer_backend *backend;
	struct session_work *s = &tp_scratch(ctx)->session;
	u64 hash;

	if (!service)
		return TP_NEXT;
	hash = tp_hash_flow(&tp_settings(ctx)->maglev_seed, flow);
	backend = choose_backend(ctx, service, hash);
	if (!backend)
		return tp_drop(ctx, NO_BACKEND);
	s->other.src = backend->address;
	s->other.word = backend->port_be | (u32)flow->sport_be << 16;
	if (open_session(ctx, hash) == TP_DROP)
		return TP_DROP;
	tp_barrier();
	translate(ctx);
	return TP_NEXT;
}
TP_COLD(first_packet, first_packet_body);

tp_inline int icmp_error_body(struct tp_ctx *ctx, u64 only_to_client)
{
	if (session_find_quoted(ctx, &sessions) &&
	    (!only_to_client || tp_scratch(ctx)->session.hit.side)) {
		session_translate_error(ctx, &sessions);
		tp_count(ctx, ERRORS_TRANSLATED);
	}
	return 0;
}
TP_COLD(icmp_error, icmp_error_body);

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

	if (tp_unlikely(!session_has_ports(flow))) {
		if (!(tp_headers(ctx)->flags & TP_LATER_FRAGMENT)) {
			if (tp_is_icmp_error(flow))
				icmp_error(ctx, false);
		} else if (flow->protocol == TP_TCP || flow->protocol == TP_UDP) {
			tp_count(ctx, STRAY_FRAGMENTS);
		}
		return TP_NEXT;
	}
	if (session_follow(ctx, &sessions, flow, &tp_settings(ctx)->timeouts, NULL)) {
		translate(ctx);
		return TP_NEXT;
	}
	/* Traffic that is none of the balancer's is spared the call. */
	tp_barrier();
	if (!find_service(ctx, flow))
		return TP_NEXT;
	return first_packet(ctx, 0) == TP_NEXT ? TP_NEXT : TP_DROP;
}

/* Replies that no chain has met. What a chain has translated already is the key of no session. */
tp_inline enum tp_verdict balancer_outbound(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);

	if (session_has_ports(flow)) {
		session_prepare(ctx, &sessions, flow);
		if (session_follow(ctx, &sessions, flow, &tp_settings(ctx)->timeouts, NULL) &&
		    tp_scratch(ctx)->session.hit.side)
			translate(ctx);
	} else if (tp_is_icmp_error(flow)) {
		icmp_error(ctx, true);
	}
	return TP_NEXT;
}

TP_FUNCTION(.find = balancer_find, .ahead = balancer_ahead, .rounds = 1, .act = balancer_act,
	    .outbound = balancer_outbound);
