/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Direct server return. The client's packets are wrapped in IP, and no reply is seen.
 *
 * Such a session has zero for the backend's port, and its backend may be of either IP version. Its
 * reverse key serves nothing.
 */
#pragma once

#include <twinpath/ip_in_ip.h>

#include "balancer_state.h"

TP_ARRAY(wrap_ids, struct balancer_ids);

tp_inline bool is_direct(struct tp_ctx *ctx, const struct tp_record *record)
{
	return uses(ctx, BALANCER_DSR) && !(u16)(record->word[SESSION_PORTS] >> 32);
}

SESSION_TCP(sessions, is_direct(ctx, record));

tp_inline const struct tp_addr *backend_of(const struct tp_record *record)
{
	return (const struct tp_addr *)&record->word[SESSION_BACKEND];
}

/* The configuration refuses an IPv6 backend whose address would pass for IPv4. */
tp_inline u8 family_of(const struct tp_addr *backend)
{
	return backend->word[0] >> 32 | backend->word[1] ? 6 : 4;
}

tp_inline const struct tp_addr *tunnel_source(struct tp_ctx *ctx, u8 family)
{
	const struct tp_addr *sources = tp_settings(ctx)->tunnel_sources;

	return family == 4 ? &sources[0] : &sources[1];
}

/* What the replies would have told: UDP is established by its second datagram. */
tp_inline int infer_state_body(struct tp_ctx *ctx, u64 unused)
{
	if (!uses(ctx, BALANCER_DSR) || tp_headers(ctx)->flags & TP_LATER_FRAGMENT)
		return 0;
	return tp_table_touch(ctx, &sessions.table, &tp_scratch(ctx)->session.hit,
			      SESSION_ESTABLISHED,
			      session_expiry(&tp_settings(ctx)->timeouts, SESSION_ESTABLISHED,
					     TP_UDP, tp_now_seconds(ctx)));
}
TP_COLD(infer_state, infer_state_body);

/*
 * CPU slots take identifications in blocks, as they share both addresses with one another. A capture is
 * run in one sequence, on whatever CPU.
 */
tp_inline u16 next_id(struct tp_ctx *ctx)
{
	u32 cpu_slot = tp_stage(ctx)->flags & TP_STAGE_REPLAY ? 0 : tp_lane(ctx);
	struct balancer_ids *all = wrap_ids_at(ctx, 0), *own = wrap_ids_at(ctx, 1 + cpu_slot);

	if (!all || !own)
		return 0;
	if (!(own->next % BALANCER_ID_BLOCK))
		own->next = tp_fetch_add(&all->next, BALANCER_ID_BLOCK);
	return ++own->next;
}

/* Wraps the packet for the backend of the session in `hit`. */
tp_inline enum tp_verdict wrap(struct tp_ctx *ctx)
{
	const struct tp_record *record = &tp_scratch(ctx)->session.hit.record;
	struct tp_outer outer = { .family = family_of(backend_of(record)) };

	if (!tp_enter_tunnel(ctx, &outer))
		return tp_drop(ctx, NO_ROOM);
	/* Routers and NICs spread a tunnel's flows by the label: RFC 6438. */
	if (outer.family == 6)
		outer.label = (record->word[SESSION_CLIENT] + record->word[SESSION_CLIENT + 1] +
			       (u32)record->word[SESSION_PORTS]) *
				      0x9e3779b97f4a7c15 >>
			      44;
	else if (outer.may_fragment)
		outer.label = next_id(ctx);
	if (!tp_wrap(ctx, &outer, tunnel_source(ctx, outer.family), backend_of(record)))
		return tp_drop(ctx, NO_ROOM);
	return TP_NEXT;
}

tp_inline int wrap_apart_body(struct tp_ctx *ctx, u64 unused)
{
	return uses(ctx, BALANCER_DSR) ? wrap(ctx) : TP_DROP;
}
TP_COLD(wrap_apart, wrap_apart_body);

/* After the short cut, which has left `hit` alone. */
tp_inline enum tp_verdict wrap_fast(struct tp_ctx *ctx, u64 backend)
{
	u64 *word = tp_scratch(ctx)->session.hit.record.word;

	word[SESSION_CLIENT] = tp_flow(ctx)->src.word[0];
	word[SESSION_BACKEND] = backend;
	word[SESSION_CLIENT + 1] = word[SESSION_BACKEND + 1] = 0;
	word[SESSION_PORTS] = (u32)tp_flow(ctx)->word;
	return wrap(ctx);
}

/* For a packet that has hit a direct session. */
tp_inline enum tp_verdict follow_direct(struct tp_ctx *ctx)
{
	const struct tp_hit *hit = &tp_scratch(ctx)->session.hit;

	if (tp_unlikely(hit->side))
		return TP_NEXT;
	if (tp_unlikely(tp_control_state(hit->record.control) != SESSION_ESTABLISHED) &&
	    tp_flow(ctx)->protocol == TP_UDP)
		infer_state(ctx, 0);
	tp_barrier();
	return wrap(ctx);
}

/* Fills in as much of `hit` as wrap() needs, for the flow in `other`. */
tp_inline void draft_direct(struct tp_ctx *ctx, const struct tp_addr *backend)
{
	struct session_work *work = &tp_scratch(ctx)->session;

	session_draft(&work->hit.record, &work->other, &(struct tp_flow){ .src = *backend }, 0, 0);
}

/*
 * Likewise, with the backend that a new session would get. Routers hash an error by its own
 * addresses, and so often bring it to a balancer that has no session for it.
 */
tp_inline int choose_direct_body(struct tp_ctx *ctx, u64 unused)
{
	struct session_work *work = &tp_scratch(ctx)->session;
	const struct balancer_service *service;
	const struct balancer_backend *backend;

	if (!uses(ctx, BALANCER_DSR))
		return false;
	service = find_service(ctx, &work->other);
	if (!service || !(service->flags & BALANCER_DSR))
		return false;
	backend = choose_backend(ctx, service, choice_hash(ctx, service, &work->other));
	if (!backend)
		return false;
	draft_direct(ctx, &backend->address);
	return true;
}
TP_COLD(choose_direct, choose_direct_body);

/* Whether the error that has its quote in `quoted` says that one of our wrappings was too big. */
tp_inline bool is_about_tunnel(struct tp_ctx *ctx)
{
	const struct tp_headers *quoted = &tp_scratch(ctx)->session.quoted;
	const struct tp_icmp *icmp = tp_data(ctx, tp_headers(ctx)->l4, sizeof(*icmp));
	u8 family = quoted->flow.family;

	return icmp && (family == 4 ? icmp->type == 3 && icmp->code == 4 : icmp->type == 2) &&
	       (quoted->flow.protocol == tp_ip_protocol(4) ||
		quoted->flow.protocol == tp_ip_protocol(6)) &&
	       !(quoted->flags & TP_LATER_FRAGMENT) &&
	       tp_addr_equal(&quoted->flow.src, tunnel_source(ctx, family));
}

/* Then parses what was wrapped into `quoted`. Gives 1 if it is of a session with that backend. */
tp_inline int find_wrapped_body(struct tp_ctx *ctx, u64 unused)
{
	struct session_work *work = &tp_scratch(ctx)->session;
	struct tp_headers *quoted = &work->quoted;
	struct tp_addr backend;

	if (!uses(ctx, BALANCER_DSR))
		return false;
	if (tp_parse_ip(ctx, quoted, quoted->flow.protocol == tp_ip_protocol(4) ? 4 : 6, quoted->l4,
			TP_NO_LIMIT))
		return false;
	tp_barrier();
	if (!session_has_ports(&quoted->flow) ||
	    quoted->l4 + sizeof(struct tp_udp) > tp_headers(ctx)->end)
		return false;
	backend = work->other.src;
	work->other = quoted->flow;
	return look_up(ctx, 0) == true && !work->hit.side && is_direct(ctx, &work->hit.record) &&
	       tp_addr_equal(backend_of(&work->hit.record), &backend);
}
TP_COLD(find_wrapped, find_wrapped_body);

/* Then makes the error one about that packet, from the service to the client: RFC 2003 4.1. */
tp_inline int relay_too_big_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *inner = &tp_scratch(ctx)->session.quoted;
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_icmp *icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	u8 family = inner->flow.family;
	u32 quote = headers->end - inner->l3, mtu, overhead = tp_ip_size(headers->flow.family);
	/* An ICMPv6 error quotes more than one of ICMPv4 may: RFC 1812 4.3.2.3. */
	u32 most = (family == 4 ? 576 : 1280) - tp_ip_size(family) - sizeof(*icmp);
	struct tp_outer outer = { .payload = sizeof(*icmp) + (quote < most ? quote : most),
				  .family = family,
				  .protocol = tp_icmp_protocol(family),
				  .ttl = TP_TUNNEL_TTL };
	int sum;

	if (!uses(ctx, BALANCER_DSR) || !icmp)
		return false;
	mtu = headers->flow.family == 4 ? (u16)tp_be32(icmp->value_be) : tp_be32(icmp->value_be);
	headers->l4 = headers->l3 + tp_ip_size(family);
	if (mtu <= overhead || !tp_move_link(ctx, inner->l3 - sizeof(*icmp) - headers->l4, family))
		return false;
	headers->flow.src = inner->flow.dst;
	headers->flow.dst = inner->flow.src;
	headers->flags = TP_REWRITTEN | TP_TUNNELLED | TP_WRAPPED | (headers->flags & TP_GUARDED);
	if (!tp_write_outer(ctx, &outer) || !tp_trim(ctx, headers->end))
		return false;
	tp_barrier();
	icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	if (!icmp)
		return false;
	*icmp = (struct tp_icmp){ .type = family == 4 ? 3 : 2,
				  .code = family == 4 ? 4 : 0,
				  .value_be = tp_be32((u16)(mtu - overhead)) };
	headers->flow.word = tp_flow_word(0, outer.protocol, family, icmp->type, true);
	sum = tp_sum_bytes(ctx, headers->l4, outer.payload);
	icmp = tp_data(ctx, headers->l4, sizeof(*icmp));
	if (sum < 0 || !icmp)
		return false;
	icmp->checksum = ~tp_fold(
		(u16)sum + (family == 4 ? 0 : tp_sum_pseudo_header(&headers->flow, outer.payload)));
	return true;
}
TP_COLD(relay_too_big, relay_too_big_body);

/* An ICMP error whose quote has been parsed, and is of no session. */
tp_inline enum tp_verdict stray_error(struct tp_ctx *ctx)
{
	enum tp_verdict verdict;

	if (!uses(ctx, BALANCER_DSR))
		return TP_NEXT;
	if (is_about_tunnel(ctx)) {
		if (find_wrapped(ctx, 0) != true)
			return TP_NEXT;
		verdict = relay_too_big(ctx, 0) == true ? TP_NEXT : tp_drop(ctx, NO_ROOM);
	} else if (choose_direct(ctx, 0) == true) {
		verdict = wrap_apart(ctx, 0);
	} else {
		return TP_NEXT;
	}
	if (verdict == TP_NEXT)
		tp_count(ctx, ERRORS_TRANSLATED);
	return verdict;
}
