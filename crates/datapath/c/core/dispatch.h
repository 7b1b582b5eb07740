/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Which packets XDP gives to the user engine, and the watchdog that keeps them when it stalls. */
#pragma once

#include <twinpath/function.h>

#include "dispatch_layout.h"
#include "metadata.h"
#include "lower_layout.h"

TP_HELPER(xdp_adjust_meta, long, struct xdp_md *md, int delta);

volatile struct tp_port_state tp_port_state TP_SECTION(".data.port");

TP_MAP(tp_sockets, BPF_MAP_TYPE_XSKMAP, 4);
TP_ARRAY(tp_queues, struct tp_queue);
TP_ARRAY(tp_split, struct tp_split);

/* The frame's place in tp_sockets and tp_queues. */
tp_inline u32 tp_queue_number(struct tp_ctx *ctx)
{
	u32 queue = ctx->md->rx_queue_index;
	const struct tp_cpu_slot *cpu_slot;

	if (!(tp_stage(ctx)->flags & TP_STAGE_STACKED))
		return queue;
	cpu_slot = tp_cpu_slots_at(ctx, bpf_get_smp_processor_id());
	if (!cpu_slot || queue >= TP_LOWER_QUEUES)
		return -1;
	return cpu_slot->packet.out_port % TP_MAX_LOWERS * TP_LOWER_QUEUES + queue;
}

/* NULL if the frame does not fit a socket. */
tp_inline struct tp_queue *tp_queue(struct tp_ctx *ctx)
{
	if (tp_unlikely(tp_length(ctx) > tp_stage(ctx)->socket_frame_max))
		return NULL;
	return tp_queues_at(ctx, tp_queue_number(ctx));
}

/*
 * Whether a queue's worker keeps up. A redirect into a full ring fails after the program has
 * returned, and a stopped process cannot raise an alarm, so this goes by the two counts alone. A
 * queue that was taken over returns once its ring is empty.
 */
tp_inline bool tp_keeps_up(struct tp_queue *queue)
{
	u64 now = bpf_jiffies64(), taken = tp_load(&queue->taken);
	long long backlog = queue->offered - taken;

	if (backlog <= 0 || taken != queue->last_taken) {
		queue->last_taken = taken;
		queue->last_progress = now;
	}
	if (backlog <= 0) {
		queue->taken_over = false;
		return true;
	}
	if (tp_likely(!queue->taken_over)) {
		if (tp_likely(backlog < TP_TAKEOVER_BACKLOG &&
			      now - queue->last_progress <= tp_port_state.patience_jiffies))
			return true;
		queue->taken_over = true;
		queue->takeovers++;
	}
	queue->kept++;
	return false;
}

tp_inline bool tp_has_socket(struct tp_ctx *ctx)
{
	u32 number = tp_queue_number(ctx);

	return bpf_map_lookup_elem(&tp_sockets, &number);
}

/* After true, the program must return XDP_REDIRECT. False if the queue has no socket. */
tp_inline bool tp_enqueue(struct tp_ctx *ctx, struct tp_queue *queue)
{
	if (bpf_redirect_map(&tp_sockets, tp_queue_number(ctx), XDP_PASS) != XDP_REDIRECT)
		return false;
	/* Only generic XDP runs one queue on several CPUs. */
	if (tp_stage(ctx)->flags & TP_STAGE_GENERIC)
		tp_add(&queue->offered, 1);
	else
		queue->offered++;
	return true;
}

/* For a packet that only the user engine can handle: it waits for the worker while there is room. */
tp_inline bool tp_insist(struct tp_ctx *ctx)
{
	struct tp_queue *queue = tp_queue(ctx);

	return queue && (long long)(queue->offered - tp_load(&queue->taken)) < TP_MAX_BACKLOG &&
	       tp_enqueue(ctx, queue);
}

/* Its mark is a secret, so only a frame that goes to a socket gets one. */
tp_inline void tp_leave_metadata(struct tp_ctx *ctx)
{
	const struct tp_headers *headers = tp_headers(ctx);
	struct tp_metadata *metadata;

	if (!(tp_stage(ctx)->flags & TP_STAGE_METADATA) ||
	    tp_likely(!(headers->flags & TP_NOT_FAST)))
		return;
	if (!tp_has_socket(ctx) || bpf_xdp_adjust_meta(ctx->md, -(int)sizeof(*metadata)))
		return;
	asm volatile("%0 = *(u32 *)(%1 + %2)"
		     : "=r"(metadata)
		     : "r"(ctx->md), "i"(offsetof(struct xdp_md, data_meta)));
	if ((u8 *)(metadata + 1) > tp_frame_start(ctx))
		return;
	metadata->mark = tp_stage(ctx)->reinject_mark;
	metadata->flow_word = headers->flow.word;
	((u64 *)metadata->rest)[0] = ((const u64 *)&headers->l3)[0];
	((u64 *)metadata->rest)[1] = ((const u64 *)&headers->l3)[1];
}

struct tp_split_ipv4 {
	struct tp_ipv4 ip;
	u16 sport_be, dport_be;
} TP_WIRE;

struct tp_split_ipv6 {
	struct tp_ipv6 ip;
	u16 sport_be, dport_be;
} TP_WIRE;

/* One byte decides for an address that is not local, and one more bit for the others. */
tp_inline bool tp_leads_through(struct tp_ctx *ctx, u32 address, u8 protocol, u16 port)
{
	const struct tp_split *split = tp_split_at(ctx, 0);
	u32 set;

	if (!split)
		return false;
	set = split->local[address * TP_SPLIT_MIXER >> (32 - TP_SPLIT_BITS)];
	if (!set)
		return true;
	return (protocol == TP_TCP || protocol == TP_UDP) &&
	       split->ports[(set - 1) % TP_SPLIT_PORT_SETS][port / 64] >> port % 64 & 1;
}

/* Reads fixed offsets and checks nothing. Fragments stay together, in the kernel. */
tp_inline bool tp_passes_through(struct tp_ctx *ctx)
{
	const struct tp_eth *eth = tp_data(ctx, 0, sizeof(*eth));
	u32 l3 = sizeof(*eth);
	u16 type_be;

	if (!eth || eth->dst.word[0] & 1)
		return false;
	type_be = eth->type_be;
	if (type_be == tp_be16(TP_ETH_VLAN)) {
		const struct tp_vlan *vlan = tp_data(ctx, l3, sizeof(*vlan));

		type_be = vlan ? vlan->type_be : 0;
		l3 += sizeof(*vlan);
	}
	if (type_be == tp_be16(TP_ETH_IPV4)) {
		const struct tp_split_ipv4 *v4 = tp_data(ctx, l3, sizeof(*v4));

		return v4 && !(v4->ip.fragment_be & ~tp_be16(TP_IPV4_DONT_FRAGMENT)) &&
		       tp_leads_through(ctx, v4->ip.dst_be, v4->ip.protocol, tp_be16(v4->dport_be));
	}
	if (type_be == tp_be16(TP_ETH_IPV6)) {
		const struct tp_split_ipv6 *v6 = tp_data(ctx, l3, sizeof(*v6));
		u64 address;

		if (!v6 || v6->ip.next == TP_FRAGMENT)
			return false;
		address = v6->ip.dst_be[0] ^ v6->ip.dst_be[1];
		return tp_leads_through(ctx, address ^ address >> 32, v6->ip.next,
					tp_be16(v6->dport_be));
	}
	return false;
}

/* Under TP_TO_USER: the packet's queue if its worker is to have it, or NULL. */
tp_inline struct tp_queue *tp_select(struct tp_ctx *ctx, u32 dispatch)
{
	struct tp_queue *queue;

	if (ctx->md->rx_queue_index < dispatch >> TP_QUEUE_SHIFT)
		return NULL;
	if (dispatch & TP_BY_ADDRESS && !tp_passes_through(ctx))
		return NULL;
	/* A socket would lose the note that tells Linux how to cut it up again. */
	if (tp_stage(ctx)->flags & TP_STAGE_GENERIC &&
	    tp_length(ctx) > tp_port_state.wire_frame_max)
		return NULL;
	queue = tp_queue(ctx);
	return queue && tp_keeps_up(queue) ? queue : NULL;
}
