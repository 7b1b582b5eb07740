/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Source translation. A port is taken if a session has the reverse key that it would give, so each
 * backend has all ports of each source to itself, and the table's locks settle every race.
 */
#pragma once

#include "balancer_state.h"

/* With nine ports in ten established, one new flow in 850 finds none. */
#define PORT_TRIES 64
/* After this many, a session that is not firm gives its port up. A flood would hold them all. */
#define GENTLE_PORT_TRIES 16

TP_ARRAY(sources, struct balancer_source);

/* Hides the draft's client behind one of the service's sources. */
tp_inline void choose_source(struct tp_ctx *ctx, const struct balancer_service *service, u32 hash)
{
	const struct balancer_source *source =
		sources_at(ctx, service->first_source + ((u64)hash * service->sources >> 32));

	if (source)
		session_set_source(&tp_scratch(ctx)->session.insert.draft, source->value);
}

/* Gives the draft the port that `dice` picks. Gives 1 if no session has it; else `hit` is that. */
tp_inline int try_port_body(struct tp_ctx *ctx, u64 dice)
{
	const struct balancer_settings *settings = tp_settings(ctx);
	struct session_work *work = &tp_scratch(ctx)->session;
	u32 port = settings->first_port + tp_hash_range(dice, settings->ports);

	if (!uses(ctx, BALANCER_SNAT))
		return false;
	session_set_source_port(&work->insert.draft, tp_be16(port));
	work->other = tp_table_key(ctx, &sessions.table, &work->insert.draft, 1);
	return !look_up(ctx, 0);
}
TP_COLD(try_port, try_port_body);

/* Gives 1 if the draft now has a port that was free a moment ago. */
tp_inline int find_port_body(struct tp_ctx *ctx, u64 seed)
{
	const struct tp_hit *holder = &tp_scratch(ctx)->session.hit;

	if (!uses(ctx, BALANCER_SNAT) || !tp_settings(ctx)->ports)
		return false;
#pragma nounroll
	for (u64 i = 0; i < PORT_TRIES; i++) {
		if (try_port(ctx, (seed + i) * 0x9e3779b97f4a7c15) == true)
			return true;
		if (i >= GENTLE_PORT_TRIES &&
		    !(tp_control_state(holder->record.control) & SESSION_FIRM) &&
		    sessions.remove(ctx, 0) == true) {
			tp_count(ctx, PORTS_RECLAIMED);
			return true;
		}
	}
	return false;
}
TP_COLD(find_port, find_port_body);
