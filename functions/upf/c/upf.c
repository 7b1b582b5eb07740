/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A 4G and 5G user plane function. functions/upf/README.md tells how its tables are kept.
 *
 * A G-PDU finds its session's rules by the TEID, and any other packet by its destination. Nothing
 * in the frame changes until a rule has matched and its meters have let the packet pass, so the
 * slow path can run a packet again from the start.
 */
#include "upf_fast_path.h"

/* The slow path hears of a thousand bad G-PDUs a second, and of a hundred at once. */
#define UPF_COMPLAINT_NS 1000000ull
#define UPF_COMPLAINT_BURST 100

/* In the place of a bucket, with UPF_NO_KEY. Any other value is the reason for a drop. */
#define UPF_NOT_OURS TP_MAX_COUNTERS
/* In the place of a verdict: it is now in a tunnel to ourselves, and has that one's key. */
#define UPF_LOOPED (TP_PUNTED + 1)

tp_inline bool upf_is_nth(const struct tp_flow *flow, const struct upf_addresses *ours, u32 nth)
{
	return tp_addr_equal(&flow->dst, &ours->address[nth]) && flow->family == ours->family[nth];
}

tp_inline bool upf_is_for(const struct tp_flow *flow, const struct upf_addresses *ours)
{
	if (tp_likely(upf_is_nth(flow, ours, 0)))
		return true;
#pragma nounroll
	for (u64 i = 1; i < UPF_MAX_ADDRESSES && i < ours->count; i++)
		if (upf_is_nth(flow, ours, i))
			return true;
	return false;
}

tp_inline const struct upf_port *upf_port(struct tp_ctx *ctx)
{
	return &tp_settings(ctx)->ports[tp_stage(ctx)->port % TP_MAX_PORTS];
}

tp_inline int upf_pool_body(struct tp_ctx *ctx, u64 unused)
{
	return tp_trie_lookup(ctx, upf_pools_at, &tp_flow(ctx)->dst, tp_flow(ctx)->family);
}
/* The number of the network whose pool has the destination, plus one. */
TP_COLD(upf_pool, upf_pool_body);

tp_inline u32 upf_network(struct tp_ctx *ctx)
{
	const struct upf_network *found;
	const struct upf_slow_request *request;
	u32 network;

	if (tp_likely(!tp_settings(ctx)->has_networks))
		return 0;
	request = upf_slow_request_of(ctx);
	network = request ? request->network : upf_port(ctx)->network;
	if (network != UPF_ANY_NETWORK)
		return network;
	network = upf_pool(ctx, 0);
	network = network ? network - 1 : 0;
	found = upf_networks_at(ctx, network);
	/* No session is in UPF_ANY_NETWORK. */
	return !request && found && found->has_port ? UPF_ANY_NETWORK : network;
}

tp_inline void upf_set_key(struct tp_ctx *ctx, u32 space, u64 key)
{
	struct upf_scratch *s = tp_scratch(ctx);
	u32 bucket = upf_bucket_of(ctx, space, key);

	s->space = space;
	s->key = key;
	s->bucket = bucket;
	if (TP_PREFETCHES)
		tp_prefetch(upf_index_at(ctx, bucket / 2));
}

tp_inline void upf_set_no_key(struct tp_ctx *ctx, u32 reason)
{
	tp_scratch(ctx)->space = UPF_NO_KEY;
	tp_scratch(ctx)->bucket = reason;
}

tp_inline void upf_find_tunnel(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	const struct gtpu_datagram *datagram;

	if (tp_unlikely(!(upf_port(ctx)->flags & UPF_PORT_N3)) && upf_is_from_smf(ctx, 0) != true)
		return upf_set_no_key(ctx, WRONG_PORT);
	datagram = tp_data(ctx, headers->l4, sizeof(*datagram));
	/* Linux reassembles for the slow path's socket, where signalling goes too. */
	if (tp_unlikely(headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT)))
		return upf_set_no_key(ctx, UPF_NOT_OURS);
	if (tp_unlikely(!datagram || headers->l4 + sizeof(*datagram) > headers->end ||
			(datagram->gtpu.flags & GTPU_VERSION_MASK) != GTPU_VERSION))
		return upf_set_no_key(ctx, MALFORMED);
	if (tp_unlikely(datagram->gtpu.type != GTPU_G_PDU))
		return upf_set_no_key(ctx, UPF_NOT_OURS);
	upf_set_key(ctx, UPF_TEID, tp_be32(datagram->gtpu.teid_be));
	if (TP_PREFETCHES)
		tp_prefetch(tp_data(
			ctx, headers->l4 + 2 * sizeof(*datagram) + sizeof(struct tp_ipv4), 1));
}

tp_inline void upf_find(struct tp_ctx *ctx)
{
	const struct upf_settings *settings = tp_settings(ctx);
	const struct tp_flow *flow = tp_flow(ctx);
	u64 address = __builtin_bswap64(flow->dst.word[0]);

	if (flow->protocol == TP_UDP) {
		if (flow->dport_be == tp_be16(UPF_GTPU_PORT) && upf_is_for(flow, &settings->n3))
			return upf_find_tunnel(ctx);
		if (tp_unlikely(flow->dport_be == settings->n4_port_be) &&
		    !(upf_port(ctx)->flags & UPF_PORT_N4) && upf_is_for(flow, &settings->n4))
			return upf_set_no_key(ctx, WRONG_PORT);
	}
	if (tp_likely(flow->family == 4))
		upf_set_key(ctx, UPF_IPV4 + 2 * upf_network(ctx), address >> 32);
	else if (flow->family == 6)
		upf_set_key(ctx, UPF_IPV6 + 2 * upf_network(ctx), address);
	else
		upf_set_no_key(ctx, UPF_NOT_OURS);
}

/* Leaves in `rule` what upf_first_rule() works out in the kernel engine. */
tp_inline void upf_ahead(struct tp_ctx *ctx, u32 round)
{
	struct upf_scratch *s = tp_scratch(ctx);
	const struct upf_rule *rule;

	if (s->space == UPF_NO_KEY)
		return;
	if (!round) {
		s->rule = upf_head(ctx, s->bucket);
		tp_prefetch(upf_rule(ctx));
		return;
	}
	s->rule = upf_follow(ctx, s->rule, s->space, s->key);
	rule = upf_rule(ctx);
	if (!s->rule || !rule)
		return;
	tp_prefetch(upf_buckets_at(ctx, rule->first_bucket));
	tp_prefetch(upf_usages_at(ctx, rule->first_usages[0]));
	if (!(rule->flags & UPF_FAST))
		tp_prefetch(upf_rest(ctx));
	if (rule->flags & (UPF_QUEUED | UPF_OWNS_IPV6))
		tp_prefetch(upf_sessions_at(ctx, rule->session));
	if (rule->next)
		tp_prefetch(upf_rules_at(ctx, rule->next));
}

/* Drops a G-PDU, and has the slow path answer it where TS 29.281 5.2.1 and 7.3.1 say so. */
tp_inline int upf_refuse_body(struct tp_ctx *ctx, u64 reason)
{
	struct upf_word *limit = upf_complaints_at(ctx, 0);
	struct upf_scratch *s = tp_scratch(ctx);
	u64 now = tp_now_ns(ctx), due;

	tp_count(ctx, reason);
	if (!limit || reason == MALFORMED || (reason == UNKNOWN_TEID && !s->key))
		return 0;
	due = tp_load(&limit->value);
	if (due >= now + UPF_COMPLAINT_BURST * UPF_COMPLAINT_NS ||
	    tp_cas(&limit->value, due, (due > now ? due : now) + UPF_COMPLAINT_NS) != due)
		return 0;
	s->note = (struct upf_note){
		.subject = s->key,
		.kind = reason == UNKNOWN_TEID ? UPF_NOTE_UNKNOWN_TEID : UPF_NOTE_UNKNOWN_EXTENSION,
	};
	return upf_send_note(ctx, s->gtpu - s->outer);
}
TP_COLD(upf_refuse, upf_refuse_body);

/* Later fragments get the ports of their first, but a forged one must not lend its own. */
tp_inline int upf_follow_fragment_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);
	struct upf_scratch *s = tp_scratch(ctx);
	u32 first = s->rule;

	if (rule && upf_owns_packet(ctx, rule))
		tp_follow_fragment(ctx, 0);
	/* The key and the bucket have done their work. */
	s->space = UPF_TEID;
	s->rule = first;
	return 0;
}
TP_COLD(upf_follow_fragment, upf_follow_fragment_body);

/* False if it is dropped. */
tp_inline bool upf_open_tunnel(struct tp_ctx *ctx, struct upf_scratch *s)
{
	const struct tp_headers *headers = tp_headers(ctx);
	int fault = gtpu_parse(ctx, s);

	tp_barrier();
	if (tp_unlikely(fault != UPF_PARSED || !upf_first_rule(ctx))) {
		upf_refuse(ctx, fault != UPF_PARSED ? fault : UNKNOWN_TEID);
		return false;
	}
	tp_barrier();
	gtpu_parse_payload(ctx, 0);
	tp_barrier();
	if (tp_unlikely(headers->flags & (TP_FIRST_FRAGMENT | TP_LATER_FRAGMENT)))
		upf_follow_fragment(ctx, 0);
	return true;
}

/* Whether its rule's tunnel ends in this UPF, as from an SGW-U to a PGW-U, and it may go there at once. */
tp_inline int upf_may_loop_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_settings *settings = tp_settings(ctx);
	const struct upf_rule_rest *rest = upf_rest(ctx);
	const struct upf_rule *rule = upf_rule(ctx);

	return rule && rest && rule->action == UPF_WRAP && settings->has_slow_path &&
	       !settings->is_slow_path && !tp_scratch(ctx)->has_looped &&
	       (!upf_is_tunnelled(ctx) || upf_port(ctx)->flags & UPF_PORT_STRICTEST) &&
	       tp_addr_equal(&rest->peer, upf_source(ctx, rule));
}
TP_COLD(upf_may_loop, upf_may_loop_body);

/* Whether the packet is to leave by Linux, which can fragment it, and reach this host. */
tp_inline bool upf_needs_socket_path(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	if (rule->action == UPF_UNWRAP && upf_may_outgrow_gateway(ctx, upf_payload_length(ctx))) {
		const struct upf_network *network = upf_networks_at(ctx, rule->network);

		if (network && network->gateway[0].word[0] | network->gateway[1].word[0])
			return true;
	}
	return rule->flags & UPF_SOCKET_PATH ||
	       (rule->flags & UPF_PEER_IPV6 && sizeof(struct tp_ipv6) + sizeof(struct tp_udp) +
							       upf_header_size(ctx, rule) +
							       upf_payload_length(ctx) >
						       tp_settings(ctx)->n3_mtu);
}

tp_inline void upf_write_note(struct tp_ctx *ctx, struct upf_note *note,
			      const struct upf_rule *rule, const struct upf_session *session,
			      u8 kind)
{
	const struct upf_rule_rest *rest = upf_rest(ctx);
	const struct upf_scratch *s = tp_scratch(ctx);

	*note = (struct upf_note){
		.subject = session->seid,
		.kind = kind,
		.direction = rule->flags & UPF_DOWNLINK,
		.notify = !!(rule->flags & UPF_NOTIFY),
		.qfi = s->qfi != UPF_NO_QFI ? s->qfi : rule->qfi & GTPU_QFI,
		.pdr = rest ? rest->pdr : 0,
		.network = upf_is_tunnelled(ctx) ? UPF_ANY_NETWORK : (s->space - UPF_IPV4) / 2,
	};
}

/*
 * Gives the packet to the slow path if it must wait, follow others or leave by a socket; else
 * TP_NEXT or UPF_LOOPED. It pays its bit rates now: a buffer is emptied faster than they allow.
 */
tp_inline int upf_divert_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_rule *rule = upf_rule(ctx);
	struct upf_session *session = rule ? upf_sessions_at(ctx, rule->session) : NULL;
	struct upf_slow_request *request = upf_slow_request_of(ctx);
	struct upf_scratch *s = tp_scratch(ctx);
	u64 *queue, word, add;
	bool buffers;

	if (!session)
		return tp_drop(ctx, NO_SESSION);
	buffers = rule->action == UPF_BUFFER;
	if (!tp_settings(ctx)->has_slow_path)
		return buffers ? tp_drop(ctx, BUFFER_FULL) : TP_NEXT;
	queue = &session->queue[rule->flags & UPF_DOWNLINK];
	word = tp_load(queue);
	if (request) {
		if (!buffers)
			return TP_NEXT;
	} else if (buffers) {
		if (word >> UPF_QUEUE_FULL_SHIFT)
			return tp_drop(ctx, BUFFER_FULL);
	} else if ((u32)word) {
		if ((word << 1 >> 1) >> UPF_QUEUE_FOLLOWER_SHIFT >= UPF_MAX_FOLLOWERS)
			return tp_drop(ctx, NO_ROOM);
	} else if (!upf_needs_socket_path(ctx, rule)) {
		return TP_NEXT;
	} else if (upf_may_loop(ctx, 0) == true) {
		return UPF_LOOPED;
	}
	if (!request && (u32)word >= UPF_MAX_IN_TRANSIT)
		return tp_drop(ctx, NO_ROOM);
	if (upf_police(ctx, 0) != true)
		return upf_drop_for_qos(ctx, rule, TOO_FAST);
	if (request) {
		upf_write_note(ctx, &request->note, rule, session, UPF_NOTE_QUEUED);
		return tp_punted(ctx);
	}
	add = buffers ? 1 : (u32)word ? 1 + (1ull << UPF_QUEUE_FOLLOWER_SHIFT) : 0;
	upf_write_note(ctx, &s->note, rule, session, add ? UPF_NOTE_QUEUED : UPF_NOTE_SOCKET_PATH);
	tp_add(queue, add);
	if (upf_send_note(ctx, s->outer_end - s->outer) != true) {
		tp_add(queue, -add);
		return tp_drop(ctx, NO_ROOM);
	}
	tp_count(ctx, PUNTED);
	return tp_punted(ctx);
}
TP_COLD(upf_divert, upf_divert_body);

/* Tells the slow path what has become of its packet. */
tp_inline void upf_tell(struct tp_ctx *ctx, const struct upf_rule *rule, enum upf_note_kind kind)
{
	struct upf_slow_request *request = upf_slow_request_of(ctx);

	if (request) {
		request->note.kind = kind;
		request->note.network = rule->network;
	}
}

tp_inline enum tp_verdict upf_to_network(struct tp_ctx *ctx, const struct upf_rule *rule,
					 bool on_offer)
{
	if (!upf_unwrap(ctx))
		return tp_drop(ctx, NO_ROOM);
	if (tp_unlikely(rule->flags & UPF_SETS_DSCP))
		upf_set_dscp(ctx, rule->tos);
	upf_direct(ctx, rule, tp_flow(ctx), on_offer);
	tp_headers(ctx)->flags |= tp_scratch(ctx)->sender;
	upf_tell(ctx, rule, on_offer ? UPF_NOTE_ALLOWED : UPF_NOTE_UNWRAPPED);
	return TP_NEXT;
}

tp_inline int upf_obey(struct tp_ctx *ctx, const struct upf_rule *rule)
{
	enum upf_destination destination = UPF_ELSEWHERE;
	int verdict = TP_NEXT;

	if (rule->action == UPF_UNWRAP) {
		/* No way leads from a data network back into one, past the functions for subscribers. */
		if (tp_unlikely(tp_scratch(ctx)->has_looped &&
				!(upf_port(ctx)->flags & UPF_PORT_STRICTEST)))
			return tp_drop(ctx, FORBIDDEN);
		if (tp_unlikely(!tp_flow(ctx)->family))
			return tp_drop(ctx, BAD_PAYLOAD);
		destination = upf_judge(ctx, 0);
		if (tp_unlikely(destination != UPF_ELSEWHERE && destination != UPF_ON_OFFER))
			return tp_drop(ctx, FORBIDDEN);
		/* Bytes behind the packet are neither counted nor sent. */
		tp_scratch(ctx)->end = tp_headers(ctx)->end;
	} else if (tp_unlikely(rule->action > UPF_BUFFER)) {
		if (rule->action == UPF_DROP)
			return tp_drop(ctx, FAR_DROPS);
		upf_admit(ctx, 0);
		return TP_DROP;
	}
	tp_barrier();
	if (rule->flags & (UPF_QUEUED | UPF_SOCKET_PATH | UPF_PEER_IPV6) ||
	    upf_may_outgrow_gateway(ctx, upf_payload_length(ctx))) {
		verdict = upf_divert(ctx, 0);
		if (verdict != TP_NEXT && verdict != UPF_LOOPED)
			return verdict == TP_PUNTED ? TP_PUNTED : TP_DROP;
	}
	tp_barrier();
	if (upf_admit(ctx, 0) != TP_NEXT)
		return TP_DROP;
	tp_barrier();
	upf_pick_tx_queue(ctx, rule, tp_scratch(ctx)->qfi);
	upf_clamp_syn(ctx);
	if (rule->action == UPF_UNWRAP)
		return upf_to_network(ctx, rule, destination == UPF_ON_OFFER);
	if (upf_wrap(ctx, 0) != true)
		return tp_drop(ctx, NO_ROOM);
	tp_headers(ctx)->flags |= tp_scratch(ctx)->sender;
	upf_tell(ctx, rule, UPF_NOTE_WRAPPED);
	if (tp_unlikely(verdict == UPF_LOOPED)) {
		struct upf_scratch *s = tp_scratch(ctx);

		upf_set_key(ctx, UPF_TEID, tp_be32(rule->teid_be));
		if (TP_PREFETCHES)
			s->rule = upf_follow(ctx, upf_head(ctx, s->bucket), s->space, s->key);
	}
	return verdict;
}

/*
 * Linux brings the packet to the slow path, which meters it. The rest of the chain is not for the
 * packet as it is now, and the slow path runs that too.
 */
tp_inline enum tp_verdict upf_step_aside(struct tp_ctx *ctx)
{
	tp_headers(ctx)->flags |= TP_FOR_LINUX | TP_ROUTE;
	return TP_BOUNCE;
}

/* Any packet that has a key. Gives a verdict, or unless it `has_looped` UPF_LOOPED. */
tp_inline int upf_any_body(struct tp_ctx *ctx, u64 has_looped)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct upf_scratch *s = tp_scratch(ctx);
	const struct upf_rule *rule;
	int reason;

	s->outer = headers->l3;
	s->outer_end = headers->end;
	s->sender = tp_keep_sender(ctx);
	s->has_looped = has_looped;
	if (s->space == UPF_TEID) {
		if (!has_looped && upf_is_aside(ctx) && !tp_settings(ctx)->is_slow_path)
			return upf_step_aside(ctx);
		if (!upf_open_tunnel(ctx, s))
			return TP_DROP;
	} else {
		if (!upf_first_rule(ctx))
			return upf_pool(ctx, 0) ? tp_drop(ctx, NO_SESSION) : TP_NEXT;
		if (upf_is_aside(ctx) && !tp_settings(ctx)->is_slow_path)
			return upf_step_aside(ctx);
		s->payload = headers->l3;
		s->end = headers->end;
		s->qfi = UPF_NO_QFI;
		/* No NIC will find it inside a tunnel. */
		if (tp_unlikely(headers->flags & TP_PARTIAL_CHECKSUM)) {
			tp_complete_checksum(ctx, 0);
			headers->flags &= ~TP_PARTIAL_CHECKSUM;
		}
	}
	tp_barrier();
	reason = upf_match(ctx, 0);
	if (tp_unlikely(reason != UPF_MATCHED))
		return tp_drop(ctx, reason);
	tp_barrier();
	rule = upf_rule(ctx);
	return rule ? upf_obey(ctx, rule) : tp_drop(ctx, NO_RULE);
}
TP_COLD(upf_any, upf_any_body);

tp_inline enum tp_verdict upf_act(struct tp_ctx *ctx)
{
	const struct upf_scratch *s = tp_scratch(ctx);
	int verdict;

	if (s->space == UPF_NO_KEY)
		return s->bucket == UPF_NOT_OURS ? TP_NEXT : tp_drop(ctx, s->bucket);
	verdict = upf_fast(ctx);
	if (tp_likely(verdict != UPF_NOT_FAST))
		return verdict;
	verdict = upf_any(ctx, false);
	if (tp_unlikely(verdict == UPF_LOOPED))
		verdict = upf_any(ctx, true);
	return verdict == TP_NEXT || verdict == TP_PUNTED || verdict == TP_BOUNCE ? verdict
										  : TP_DROP;
}

TP_FUNCTION(.find = upf_find, .ahead = upf_ahead, .rounds = 2, .act = upf_act);
