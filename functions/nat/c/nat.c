/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Source NAT for IPv4. A packet of a known flow costs one lookup, of its session.
 *
 * Only the inside opens sessions. What comes in without one is translated by its mapping or its
 * forward alone, so nobody outside can fill a table. A hairpin goes out, and then comes in.
 */
#include "nat_mapping.h"
#include "nat_unmapped.h"

/* A session's SESSION_NOTE, if its destination is in the pool. */
#define NAT_HAIRPIN 1

#define NAT_FRAGMENT_SECONDS 5
#define NAT_FRAGMENT_TRIES 16
#define NAT_ANY_FRAGMENT (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT)

enum nat_way {
	NAT_NO_WAY,
	NAT_WAY_IN,
	NAT_WAY_OUT,
	NAT_WAY_ROUND,
};

/* By the addresses of `key`. */
tp_inline int nat_way_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_flow *key = &tp_scratch(ctx)->key;
	u32 to = tp_trie_lookup(ctx, realms_at, &key->dst, 4);

	tp_scratch(ctx)->is_for_pool = to == NAT_POOL;
	if (to == NAT_INSIDE || to == NAT_EXCEPTED || !tp_is_routable(&key->dst, 4) ||
	    !tp_is_routable(&key->src, 4))
		return NAT_NO_WAY;
	if (tp_trie_lookup(ctx, realms_at, &key->src, 4) != NAT_INSIDE)
		return to == NAT_POOL ? NAT_WAY_IN : NAT_NO_WAY;
	if (to == NAT_POOL)
		return NAT_WAY_ROUND;
	return nat_host_has(ctx, key->dst.word[0]) == true ? NAT_NO_WAY : NAT_WAY_OUT;
}
TP_COLD(nat_way, nat_way_body);

/* A quick test, true of what is neither from the inside nor for the pool. */
tp_inline bool nat_is_foreign(struct tp_ctx *ctx)
{
	const struct tp_flow *flow = tp_flow(ctx);

	return tp_trie_lookup(ctx, realms_at, &flow->src, 4) != NAT_INSIDE &&
	       tp_trie_lookup(ctx, realms_at, &flow->dst, 4) != NAT_POOL;
}

tp_inline bool nat_came_from_outside(struct tp_ctx *ctx)
{
	u32 port = tp_stage(ctx)->port % TP_MAX_PORTS;

	/* At TC the port is the one that the packet leaves by. */
	return tp_settings(ctx)->outside_ports[port / 64] >> port % 64 & 1 &&
	       !(tp_headers(ctx)->flags & TP_FORWARDED);
}

/* Tells the mapping of the session in `hit` of any change since `before`. It overwrites `hit`. */
tp_inline void nat_follow_lease(struct tp_ctx *ctx)
{
	struct scratch *s = tp_scratch(ctx);
	bool is_closed = session_is_closed(tp_control_state(s->session.hit.record.control));
	bool was_closed = session_is_closed(tp_control_state(s->before));

	if (nat_lease_is_due(ctx, s->before))
		nat_lease(ctx, is_closed == was_closed ? NAT_RENEW
			       : is_closed	       ? NAT_LEAVE
						       : NAT_JOIN);
}

/* Translates `key` by the session in `hit`. */
tp_inline int nat_use_session_body(struct tp_ctx *ctx, u64 unused)
{
	tp_scratch(ctx)->key = session_translation(ctx, &sessions);
	nat_follow_lease(ctx);
	return NAT_DONE;
}
TP_COLD(nat_use_session, nat_use_session_body);

/* Finds the session of `key`, which was not prepared. An error leaves it as it is. */
tp_inline int nat_follow_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);

	if (s->is_error) {
		s->before = 0;
		s->session.other = s->key;
		return nat_find_session(ctx);
	}
	session_prepare(ctx, &sessions, &s->key);
	return session_follow(ctx, &sessions, &s->key, &tp_settings(ctx)->timeouts, &s->before);
}
TP_COLD(nat_follow, nat_follow_body);

/* Translates one end of `key` by the mapping or forward in `hit`. */
tp_inline enum nat_outcome nat_use_mapping(struct tp_ctx *ctx, u32 side)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_record *record = &s->session.hit.record;

	if (side) {
		s->key.dst.word[0] = record->word[SESSION_CLIENT];
		s->key.dport_be = record->word[SESSION_PORTS];
	} else {
		s->key.src.word[0] = record->word[SESSION_SOURCE];
		s->key.sport_be = session_source_port(record);
	}
	return NAT_DONE;
}

/*
 * Translates the destination of a `key` that has no session. With `only_ask`, it tells whether
 * that port is in use by NAT, and changes nothing.
 */
tp_inline int nat_inward_body(struct tp_ctx *ctx, u64 only_ask)
{
	const struct nat_settings *settings = tp_settings(ctx);
	struct scratch *s = tp_scratch(ctx);
	const struct tp_flow *key = &s->key;

	if (key->protocol != TP_TCP && key->protocol != TP_UDP)
		return NAT_NOT_OURS;
	s->is_shared = nat_host_has(ctx, key->dst.word[0]);
	nat_ask_outside(ctx, key->protocol, key->dst.word[0], key->dport_be);
	if (nat_find_forward(ctx))
		return only_ask ? NAT_DONE : nat_use_mapping(ctx, 1);
	if (s->is_shared && !nat_is_spare(ctx, tp_be16(key->dport_be)))
		return NAT_NOT_OURS;
	if (nat_find_mapping(ctx)) {
		if (only_ask)
			return NAT_DONE;
		return settings->filters ? nat_drop(ctx, FILTERED) : nat_use_mapping(ctx, 1);
	}
	if (s->is_shared || tp_be16(key->dport_be) - settings->first_port >= settings->ports)
		return NAT_NOT_OURS;
	/* In silence, as it may be half of a simultaneous open: RFC 5382, REQ-4. */
	return nat_drop(ctx, NO_MAPPING);
}
TP_COLD(nat_inward, nat_inward_body);

/* Opens a session for `key` on the mapping in `hit`. */
tp_inline int nat_open_body(struct tp_ctx *ctx, u64 note)
{
	struct scratch *s = tp_scratch(ctx);
	struct session_work *work = &s->session;
	struct tp_record *draft = &work->insert.draft;
	enum tp_insert_result result;

	work->other = tp_flow_reverse(&s->key);
	session_begin(ctx, &sessions, &s->key, &tp_settings(ctx)->timeouts, 0);
	tp_barrier();
	session_set_source(draft, work->hit.record.word[SESSION_SOURCE]);
	session_set_source_port(draft, session_source_port(&work->hit.record));
	draft->word[SESSION_NOTE] = note;
	result = session_open(ctx, &sessions);
	/* A session has outlived the mapping that had this port before. */
	if (result == TP_CLASH &&
	    nat_find_rival(ctx, draft->word[SESSION_SOURCE], session_source_port(draft)) &&
	    !(tp_control_state(work->hit.record.control) & SESSION_ASSURED)) {
		sessions.remove(ctx, 0);
		result = session_open(ctx, &sessions);
	}
	if (result == TP_CLASH)
		return nat_drop(ctx, nat_maps(s->key.protocol) ? NO_FREE_PORT : PEER_IN_USE);
	if (result != TP_INSERTED && result != TP_EXISTS)
		return nat_no_room(ctx, result);
	tp_barrier();
	s->key = session_translation(ctx, &sessions);
	if (result == TP_INSERTED) {
		session_opened(ctx);
		tp_count(ctx, SESSIONS_OPENED);
		nat_lease(ctx, NAT_JOIN);
	}
	return NAT_DONE;
}
TP_COLD(nat_open, nat_open_body);

/* Likewise, as if a mapping gave the flow its paired address and left it its port. */
tp_inline int nat_open_unmapped(struct tp_ctx *ctx)
{
	struct scratch *s = tp_scratch(ctx);
	struct tp_record *mapping = &s->session.hit.record;

	mapping->word[SESSION_SOURCE] = nat_paired_address(ctx, s->key.src.word[0]);
	session_set_source_port(mapping, s->key.sport_be);
	return mapping->word[SESSION_SOURCE] ? nat_open(ctx, 0) : nat_drop(ctx, NO_FREE_PORT);
}

/* Translates the source of a `key` that has no session. Errors and resets open none. */
tp_inline int nat_outward_body(struct tp_ctx *ctx, u64 note)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_flow *key = &s->key;
	bool mapped;

	if (!s->is_error && key->protocol == TP_ICMPV4 &&
	    !tp_is_icmp_request(4, tp_flow(ctx)->icmp_type))
		return nat_drop(ctx, UNTRANSLATABLE);
	if (!nat_maps(key->protocol))
		return s->is_error ? nat_drop(ctx, NO_MAPPING) : nat_open_unmapped(ctx);
	nat_ask_inside(ctx, key->protocol, key->src.word[0], key->sport_be);
	if (nat_find_forward(ctx))
		return nat_use_mapping(ctx, 0);
	mapped = nat_find_mapping(ctx);
	if (s->is_error || session_tcp_flags(ctx) & TP_TCP_RST)
		return mapped ? nat_use_mapping(ctx, 0) : nat_drop(ctx, NO_MAPPING);
	if (!mapped && nat_map(ctx, 0) != NAT_DONE)
		return NAT_DROPPED;
	return nat_open(ctx, note);
}
TP_COLD(nat_outward, nat_outward_body);

/* Translates `key` all the way. `has_session` says that `hit` holds its session. */
tp_inline enum nat_outcome nat_translate_key(struct tp_ctx *ctx, bool has_session)
{
	struct scratch *s = tp_scratch(ctx);
	const struct tp_hit *hit = &s->session.hit;
	int way, outcome;

	if (!has_session)
		way = nat_way(ctx, 0);
	else if (nat_is_hosts_own(&hit->record))
		way = NAT_NO_WAY;
	else if (hit->side)
		way = NAT_WAY_IN;
	else
		way = hit->record.word[SESSION_NOTE] == NAT_HAIRPIN ? NAT_WAY_ROUND : NAT_WAY_OUT;
	if (way == NAT_WAY_IN)
		return has_session ? nat_use_session(ctx, 0) : nat_inward(ctx, false);
	if (way != NAT_WAY_OUT && way != NAT_WAY_ROUND)
		return NAT_NOT_OURS;
	if (nat_came_from_outside(ctx)) {
		if (has_session)
			nat_use_session(ctx, 0);
		return nat_drop(ctx, FORGED);
	}
	/* What is for the host's own ports keeps its source. */
	if (way == NAT_WAY_ROUND && !has_session && (outcome = nat_inward(ctx, true)) != NAT_DONE)
		return outcome;
	s->went_out = true;
	outcome = has_session ? nat_use_session(ctx, 0)
			      : nat_outward(ctx, way == NAT_WAY_ROUND ? NAT_HAIRPIN : 0);
	if (outcome != NAT_DONE || way == NAT_WAY_OUT)
		return outcome;
	outcome = nat_follow(ctx, 0) == true ? nat_use_session(ctx, 0) : nat_inward(ctx, false);
	if (outcome == NAT_NOT_OURS)
		return nat_drop(ctx, NO_MAPPING);
	if (outcome == NAT_DONE)
		tp_count(ctx, HAIRPINNED);
	return outcome;
}

/*
 * Gives a fragment that has been translated an id which no other inside host is using towards its
 * destination: RFC 6864 5.3. It keeps its own if it can. Any fragment may be the first to come.
 */
tp_inline int nat_renumber_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct scratch *s = tp_scratch(ctx);
	struct session_work *work = &s->session;
	enum tp_insert_result result = TP_EXISTS;
	struct tp_ipv4 *ip;
	u16 id_be;

	nat_ask_inside(ctx, headers->flow.protocol, s->sender_be, headers->fragment_id);
	work->other.dst = headers->flow.dst;
	if (nat_find_fragment(ctx)) {
		tp_table_touch(ctx, &fragments.table, &work->hit, 0, s->now + NAT_FRAGMENT_SECONDS);
	} else {
		nat_draft(ctx, &work->other, headers->flow.src.word[0], headers->fragment_id, 0,
			  s->now + NAT_FRAGMENT_SECONDS);
		s->key = work->other;
		nat_begin_search(ctx);
#pragma nounroll
		for (u32 i = 0; i < NAT_FRAGMENT_TRIES; i++) {
			result = session_open(ctx, &fragments);
			if (result != TP_CLASH)
				break;
			session_set_source_port(&work->insert.draft, nat_search_on(ctx, 0x10000));
		}
	}
	if (result != TP_INSERTED && result != TP_EXISTS)
		return nat_drop(ctx, NO_FRAGMENT_ID);
	id_be = session_source_port(&work->hit.record);
	ip = tp_data(ctx, headers->l3, sizeof(*ip));
	if (ip && ip->id_be != id_be) {
		ip->checksum = tp_checksum_adjust(ip->checksum, tp_sum_change(ip->id_be, id_be));
		ip->id_be = id_be;
		headers->fragment_id = id_be;
		tp_count(ctx, FRAGMENTS_RENUMBERED);
	}
	return NAT_DONE;
}
TP_COLD(nat_renumber, nat_renumber_body);

/* Whether some bytes sum to zero, or are not all there to tell. */
tp_inline bool nat_checksum_holds(struct tp_ctx *ctx, u32 from, u32 to)
{
	int sum = tp_sum_bytes(ctx, from, to - from);

	return sum < 0 || sum == 0xffff;
}

/* Puts the key of the replies to an error's quote into `key`. */
tp_inline int nat_read_error_body(struct tp_ctx *ctx, u64 unused)
{
	struct scratch *s = tp_scratch(ctx);

	if (!session_parse_quote(ctx, &s->session))
		return false;
	s->key = s->session.other;
	return true;
}
TP_COLD(nat_read_error, nat_read_error_body);

/* RFC 5508, REQ-3 to REQ-5. */
tp_inline int nat_rewrite_error_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	struct scratch *s = tp_scratch(ctx);
	struct session_work *work = &s->session;

	if (!nat_checksum_holds(ctx, work->quoted.l3, work->quoted.l4) ||
	    (!(headers->flags & TP_FIRST_FRAGMENT) &&
	     !nat_checksum_holds(ctx, headers->l4, headers->end)))
		return nat_drop(ctx, BAD_ERROR);
	work->other = tp_flow_reverse(&s->key);
	tp_barrier();
	tp_rewrite_icmp_error(ctx, &work->quoted, &work->other);
	tp_count(ctx, ERRORS_TRANSLATED);
	return NAT_DONE;
}
TP_COLD(nat_rewrite_error, nat_rewrite_error_body);

tp_inline int nat_rewrite_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_flow *to = &tp_scratch(ctx)->key;

	if (!nat_maps(to->protocol))
		to->word = tp_flow(ctx)->word;
	tp_rewrite_any(ctx, to);
	return NAT_DONE;
}
TP_COLD(nat_rewrite, nat_rewrite_body);

/* A packet without a key. On its way out, a later fragment needs none: the pairing tells enough. */
tp_inline int nat_without_key_body(struct tp_ctx *ctx, u64 unused)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;
	struct scratch *s = tp_scratch(ctx);
	bool is_stray = headers->flags & TP_LATER_FRAGMENT && nat_maps(flow->protocol) &&
			(!flow->known || tp_is_icmp_error(flow));
	int way;

	s->key = *flow;
	way = nat_way(ctx, 0);
	if (is_stray && way != NAT_NO_WAY)
		tp_count(ctx, STRAY_FRAGMENTS);
	if (way != NAT_WAY_OUT)
		return NAT_NOT_OURS;
	if (nat_came_from_outside(ctx))
		return nat_drop(ctx, FORGED);
	if (!is_stray)
		return nat_drop(ctx, UNTRANSLATABLE);
	s->key.src.word[0] = nat_paired_address(ctx, s->sender_be);
	if (!s->key.src.word[0])
		return nat_drop(ctx, NO_FREE_PORT);
	s->went_out = true;
	tp_readdress(ctx, &s->key);
	return NAT_DONE;
}
TP_COLD(nat_without_key, nat_without_key_body);

/* Any IPv4 packet. One with ports has been looked up, and `has_session` tells the result. */
tp_inline int nat_any_body(struct tp_ctx *ctx, u64 has_session)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;
	struct scratch *s = tp_scratch(ctx);
	int outcome = NAT_NOT_OURS;
	bool has_key;

	s->now = tp_now_seconds(ctx);
	s->sender_be = flow->src.word[0];
	s->went_out = s->is_for_pool = s->is_shared = false;
	s->is_error = tp_is_icmp_error(flow);
	has_key = s->is_error ? nat_read_error(ctx, 0) == true : session_key_of(flow, &s->key);
	tp_barrier();
	has_key = has_key && !nat_would_break(s->key.protocol);
	if (has_key) {
		if (!session_has_ports(flow))
			has_session = nat_follow(ctx, 0) == true;
		outcome = nat_translate_key(ctx, has_session);
	}
	tp_barrier();
	if (outcome == NAT_DONE)
		outcome = s->is_error ? nat_rewrite_error(ctx, 0) : nat_rewrite(ctx, 0);
	else if (outcome == NAT_NOT_OURS && (!has_key || s->is_error))
		outcome = nat_without_key(ctx, 0);
	if (outcome == NAT_DONE && s->went_out && headers->flags & NAT_ANY_FRAGMENT)
		outcome = nat_renumber(ctx, 0);
	if (outcome == NAT_NOT_OURS && s->is_for_pool && !s->is_shared)
		tp_headers(ctx)->flags |= TP_UNSERVED;
	return outcome;
}
TP_COLD(nat_any, nat_any_body);

/* Whether a packet is IPv4 and its own key. */
tp_inline bool nat_has_ports(const struct tp_flow *flow)
{
	u32 kind = flow->word >> 32;

	return kind == tp_flow_word(0, TP_TCP, 4, 0, true) >> 32 ||
	       kind == tp_flow_word(0, TP_UDP, 4, 0, true) >> 32;
}

tp_inline void nat_find(struct tp_ctx *ctx)
{
	if (nat_has_ports(tp_flow(ctx)))
		session_prepare(ctx, &sessions, tp_flow(ctx));
}

tp_inline void nat_ahead(struct tp_ctx *ctx, u32 round)
{
	if (nat_has_ports(tp_flow(ctx)))
		session_prefetch(ctx, &sessions);
}

/* What the short cut has declined: a fragment, a tagged frame, or a renewal that a mapping must know. */
tp_inline int nat_follow_ports_body(struct tp_ctx *ctx, u64 unused)
{
	return session_follow(ctx, &sessions, tp_flow(ctx), &tp_settings(ctx)->timeouts,
			      &tp_scratch(ctx)->before);
}
TP_COLD(nat_follow_ports, nat_follow_ports_body);

tp_inline enum tp_verdict nat_act(struct tp_ctx *ctx)
{
	const struct nat_settings *settings = tp_settings(ctx);
	const struct tp_flow *flow = tp_flow(ctx);
	struct session_fast local = {}, *fast;
	enum session_outcome session = SESSION_ABSENT;
	int outcome;

	if (tp_likely(nat_has_ports(flow))) {
		fast = session_fast_room(ctx, &sessions, &local);
		session = session_follow_fast(ctx, &sessions, &settings->timeouts,
					      settings->lease_mask, nat_came_from_outside(ctx),
					      false, fast);
		if (session == SESSION_ABSENT && nat_is_foreign(ctx))
			return TP_NEXT;
	} else if (flow->family != 4) {
		return TP_NEXT;
	}
	if (tp_likely(session == SESSION_FOLLOWED)) {
		session_rewrite_fast(ctx, fast);
		if (tp_unlikely(fast->before)) {
			tp_scratch(ctx)->before = (u32)fast->before;
			tp_scratch(ctx)->now = tp_now_seconds(ctx);
			nat_follow_lease(ctx);
		}
		return TP_NEXT;
	}
	tp_scratch(ctx)->before = 0;
	outcome = nat_any(ctx, session == SESSION_DECLINED && nat_follow_ports(ctx, 0) == true);
	return outcome == NAT_DROPPED ? TP_DROP : TP_NEXT;
}

/*
 * What Linux routes out from inside, and no chain has met: from the UPF's slow path, a container's
 * bridge or a VPN. A packet that Linux has encrypted or masqueraded has the host's own source.
 */
tp_inline enum tp_verdict nat_outbound(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct tp_flow *flow = &headers->flow;
	bool has_ports = nat_has_ports(flow);

	if (headers->flags & TP_REWRITTEN || flow->family != 4)
		return TP_NEXT;
	if (!nat_maps(flow->protocol) && tp_trie_lookup(ctx, realms_at, &flow->src, 4) == NAT_POOL)
		nat_claim(ctx, 0);
	if (!(headers->flags & TP_ROUTE))
		return TP_NEXT;
	tp_scratch(ctx)->key = *flow;
	if (nat_way(ctx, 0) != NAT_WAY_OUT || nat_host_has(ctx, flow->src.word[0]))
		return TP_NEXT;
	tp_scratch(ctx)->before = 0;
	nat_find(ctx);
	return nat_any(ctx, has_ports && nat_follow_ports(ctx, 0) == true) == NAT_DROPPED ? TP_DROP
											  : TP_NEXT;
}

TP_FUNCTION(.find = nat_find, .ahead = nat_ahead, .rounds = 1, .act = nat_act,
	    .outbound = nat_outbound);
