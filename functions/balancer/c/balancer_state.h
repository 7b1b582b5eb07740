/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The balancer's counters and tables, and how it finds a service and a backend in them. */
#pragma once

#include <twinpath/address_filter.h>

#include "balancer_layout.h"
#include "conntrack/session_icmp.h"
#include "conntrack/session_fast_path.h"

enum {
	NO_BACKEND,
	TABLE_FULL,
	TABLE_CONTENDED,
	NO_FREE_PORT,
	SESSIONS_OPENED,
	PORTS_MAPPED,
	ERRORS_TRANSLATED,
	STRAY_FRAGMENTS,
	PORTS_RECLAIMED,
	WRAPPED_UNTRACKED,
	NO_ROOM,
	STRAY_REPLIES,
	AT_CAP,
	EVICTED_AT_CAP,
};

TP_COUNTERS([NO_BACKEND] = TP_DROPS("no_backend"), [TABLE_FULL] = TP_DROPS("table_full"),
	    [TABLE_CONTENDED] = TP_DROPS("table_contended"),
	    [NO_FREE_PORT] = TP_DROPS("no_free_port"),
	    [SESSIONS_OPENED] = TP_COUNTS("sessions_opened"),
	    [PORTS_MAPPED] = TP_COUNTS("client_ports_changed"),
	    [ERRORS_TRANSLATED] = TP_COUNTS("icmp_errors_translated"),
	    [STRAY_FRAGMENTS] = TP_COUNTS("fragments_without_first"),
	    [WRAPPED_UNTRACKED] = TP_COUNTS("wrapped_without_session"),
	    [PORTS_RECLAIMED] = TP_COUNTS("source_ports_reclaimed"),
	    [NO_ROOM] = TP_DROPS("no_room_to_wrap"),
	    [STRAY_REPLIES] = TP_COUNTS("replies_without_session"),
	    [AT_CAP] = TP_DROPS("service_at_cap"), [EVICTED_AT_CAP] = TP_COUNTS("evicted_at_cap"));

struct scratch {
	struct session_work session;
	u64 hash; /* that a new session's backend was chosen by */
	u64 dice; /* of a search for a port */
	u64 pool; /* the hash of the pool that is searched */
	u32 first_slot; /* these two are its service's */
	u32 cap;
	u64 holder; /* what `slot` had in it */
	u32 slot;
	u32 silent; /* unanswered handshakes that the search has met */
};

TP_SCRATCH(struct scratch);
TP_SETTINGS(struct balancer_settings);

/* The verifier removes a mode's code if this is false. A cold function must ask for itself. */
tp_inline bool uses(struct tp_ctx *ctx, enum balancer_flag flag)
{
	return tp_unlikely(tp_settings(ctx)->flags & flag);
}

tp_inline struct tp_flow balancer_key(struct tp_ctx *ctx, const struct tp_table *table,
				      const struct tp_record *record, u32 side)
{
	return uses(ctx, BALANCER_SNAT) ? session_key(ctx, table, record, side)
					: session_key_narrow(ctx, table, record, side);
}

SESSION_TABLE(sessions, balancer_key, SESSION_BY_SERVICE);
TP_ARRAY(services, struct balancer_service);
/* Each slot has a backend, counted from the service's first. */
TP_ARRAY(maglev, u64);
TP_ARRAY(backends, struct balancer_backend);

/* Gives 1 if the key in `other` has a session, which is then in `hit`. */
tp_inline int look_up_body(struct tp_ctx *ctx, u64 unused)
{
	return session_get(ctx, &sessions, &tp_scratch(ctx)->session.other, tp_now_seconds(ctx));
}
TP_COLD(look_up, look_up_body);

tp_inline const struct balancer_service *find_entry(struct tp_ctx *ctx, const struct tp_flow *key)
{
	const struct balancer_settings *settings = tp_settings(ctx);
	u32 slot =
		tp_hash_range(tp_hash_flow(&settings->service_seed, key), settings->service_slots);

#pragma nounroll
	for (u32 i = 0; i < BALANCER_SERVICE_PROBES; i++) {
		const struct balancer_service *service = services_at(ctx, slot + i);

		if (!service || !service->key.word)
			break;
		if (service->key.word == key->word && tp_addr_equal(&service->key.dst, &key->dst))
			return service;
	}
	return NULL;
}

tp_inline const struct balancer_service *find_service(struct tp_ctx *ctx,
						      const struct tp_flow *flow)
{
	struct tp_flow key = { .dst = flow->dst, .word = flow->word >> 16 << 16 };

	return find_entry(ctx, &key);
}

/* What a backend is chosen by. */
tp_inline u64 choice_hash(struct tp_ctx *ctx, const struct balancer_service *service,
			  const struct tp_flow *flow)
{
	struct tp_flow key = *flow;

	if (uses(ctx, BALANCER_AFFINITY) && service->flags & BALANCER_AFFINITY)
		key = (struct tp_flow){ .src = flow->src,
					.word = tp_flow_word(0, 0, flow->family, 0, false) };
	return tp_hash_flow(&tp_settings(ctx)->maglev_seed, &key);
}

tp_inline const struct balancer_backend *
choose_backend(struct tp_ctx *ctx, const struct balancer_service *service, u64 hash)
{
	u32 bit = tp_hash_range(hash, BALANCER_MAGLEV_SIZE) << service->slot_order, choice, heir;
	const u64 *word = maglev_at(ctx, service->maglev + bit / 64);
	const struct balancer_backend *backend;

	if (!word)
		return NULL;
	choice = tp_load(word) >> bit % 64 & ((1 << (1 << service->slot_order)) - 1);
	backend = backends_at(ctx, service->first_backend + choice);
	heir = backend ? tp_load(&backend->heir) : 0;
	return tp_unlikely(heir) ? backends_at(ctx, heir - 1) : backend;
}
