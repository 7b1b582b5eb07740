/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The kernel engine, around the function in TP_SOURCE.
 *
 * A chain is one program for each function, joined by tail calls, so each has the verifier's whole
 * budget and the whole stack. The first is loaded as tp_head, which has the choice of engine and
 * the parser built in; the others as tp_link. The egress stage is a link too.
 */
#include TP_SOURCE

#include "../core/account.h"
#include "../core/dispatch.h"
#ifndef TP_IS_EGRESS
#include "../core/early.h"
#endif

char tp_license[] TP_SECTION("license") = "Dual MIT/GPL";

TP_MAP(tp_hot, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_MAP(tp_next, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_MAP(tp_egress, BPF_MAP_TYPE_PROG_ARRAY, 4);
TP_MAP(tp_afresh, BPF_MAP_TYPE_CPUMAP, 4);
TP_MAP(tp_headroom, BPF_MAP_TYPE_DEVMAP_HASH, 8);

/* After true, the program must return XDP_REDIRECT. False if the port needs no headroom made. */
tp_inline bool tp_send_with_headroom(struct tp_ctx *ctx, u32 ifindex)
{
	return tp_stage(ctx)->flags & TP_STAGE_HEADROOM &&
	       bpf_redirect_map(&tp_headroom, ifindex, XDP_PASS) == XDP_REDIRECT;
}

tp_inline int tp_finish(struct tp_ctx *ctx, enum tp_verdict verdict)
{
	tp_account(tp_totals(ctx->cpu_slot, ctx->packet), ctx->packet, verdict);
	switch (verdict) {
	case TP_NEXT:
#ifdef TP_IS_EGRESS
		/* A veth passes the sender's own buffer on, with a note of where to finish a checksum
		 * that a tunnel has made untrue. From a CPU map, Linux gets the bytes in a new one. */
		if (ctx->packet->from_veth && ctx->packet->headers.flags & TP_TUNNELLED)
			return bpf_redirect_map(&tp_afresh, 0, XDP_PASS);
#endif
		return XDP_PASS;
	case TP_BOUNCE:
		if (tp_stage(ctx)->flags & TP_STAGE_VETH_LOSES_TX && ctx->packet->from_veth)
			return bpf_redirect(ctx->md->ingress_ifindex, 0);
		return tp_send_with_headroom(ctx, ctx->md->ingress_ifindex) ? XDP_REDIRECT : XDP_TX;
	case TP_REDIRECT:
		if (tp_send_with_headroom(ctx, ctx->packet->out_ifindex))
			return XDP_REDIRECT;
		return bpf_redirect(ctx->packet->out_ifindex, 0);
	default:
		return XDP_DROP;
	}
}

tp_inline enum tp_verdict tp_run(struct tp_ctx *ctx)
{
	if (tp_steps.find)
		tp_steps.find(ctx);
	return tp_steps.act(ctx);
}

tp_inline int tp_go_on(struct tp_ctx *ctx, enum tp_verdict verdict)
{
#if defined(TP_IS_EGRESS)
	return tp_finish(ctx, verdict);
#elif defined(TP_IS_HANDOVER)
	if (verdict != TP_NEXT)
		return tp_finish(ctx, verdict);
	return tp_insist(ctx) ? XDP_REDIRECT : tp_finish(ctx, tp_drop(ctx, HANDOVER_NO_WORKER));
#else
	if (verdict == TP_NEXT && !(tp_stage(ctx)->flags & TP_STAGE_LAST))
		TP_JUMP(ctx->md, tp_next);
	else if (tp_needs_egress(ctx->packet, verdict))
		TP_JUMP(ctx->md, tp_egress);
	else
		return tp_finish(ctx, verdict);
	tp_totals(ctx->cpu_slot, ctx->packet)->chain_gone++;
	return tp_finish(ctx, TP_DROP);
#endif
}

TP_SECTION("xdp") int tp_link(struct xdp_md *md)
{
	struct tp_ctx ctx;

	return tp_enter(&ctx, md) ? tp_go_on(&ctx, tp_run(&ctx)) : XDP_ABORTED;
}

#ifndef TP_IS_EGRESS
/* Whether the user engine has had this frame already. If so, takes its mark off. */
tp_inline bool tp_was_reinjected(struct tp_ctx *ctx, u32 length)
{
	const u64 *mark = tp_data(ctx, length - sizeof(*mark), sizeof(*mark));

	return mark && *mark == tp_stage(ctx)->reinject_mark &&
	       tp_trim(ctx, length - sizeof(*mark));
}

/* False if the frame is malformed, which it counts. */
tp_inline bool tp_admit(struct tp_ctx *ctx)
{
	u32 flags = tp_stage(ctx)->flags, missing = 0;
	enum tp_fault fault;

	ctx->packet->port = tp_stage(ctx)->port;
	if (flags & TP_STAGE_REPLAY) {
		ctx->packet->now_ns = tp_port_state.replay_now_ns;
		missing = tp_port_state.replay_missing;
	} else {
		ctx->packet->from_veth = flags & TP_STAGE_VETH;
	}
	fault = tp_ingress(ctx, tp_length(ctx) + missing);
	if (tp_unlikely(fault)) {
		tp_account_fault(tp_totals(ctx->cpu_slot, ctx->packet), fault);
		return false;
	}
	/* From here the verifier need not know how the frame was parsed. */
	tp_barrier();
	return true;
}

#ifdef TP_OFFLOADS
/* The hottest drop rules, before the sockets. The head has found the worker ready. */
TP_SECTION("xdp") int tp_prefilter(struct xdp_md *md)
{
	struct tp_queue *queue;
	struct tp_ctx ctx;

	if (!tp_enter(&ctx, md))
		return XDP_ABORTED;
	if (tp_admit(&ctx) && (tp_lacks_its_first(&ctx) || tp_run(&ctx) == TP_NEXT)) {
		queue = tp_queue(&ctx);
		if (queue && tp_enqueue(&ctx, queue))
			return XDP_REDIRECT;
		tp_totals(ctx.cpu_slot, ctx.packet)->chain_gone++;
	}
	return tp_finish(&ctx, TP_DROP);
}
#endif

TP_SECTION("xdp") int tp_head(struct xdp_md *md)
{
	u32 dispatch = tp_port_state.dispatch;
	struct tp_ctx ctx = { .md = md };
	enum tp_verdict verdict;
	struct tp_queue *queue;

	if (tp_stage(&ctx)->flags & TP_STAGE_GENERIC && tp_was_reinjected(&ctx, tp_length(&ctx)))
		return XDP_PASS;
	if (dispatch & TP_TO_USER && (queue = tp_select(&ctx, dispatch))) {
		if (dispatch & TP_PREFILTERED && tp_has_socket(&ctx))
			TP_JUMP(md, tp_hot);
		if (tp_enqueue(&ctx, queue))
			return XDP_REDIRECT;
	}
	if (!tp_enter(&ctx, md))
		return XDP_ABORTED;
	if (!tp_admit(&ctx))
		return tp_finish(&ctx, TP_DROP);
	if (tp_lacks_its_first(&ctx)) {
		/* That may be waiting in the socket's ring. */
		if (tp_port_state.dispatch & (TP_TO_USER | TP_DRAINING) && tp_insist(&ctx))
			return XDP_REDIRECT;
		if (tp_hold(&ctx, 0) == true)
			return XDP_DROP;
	}
	tp_barrier();
	verdict = tp_run(&ctx);
#ifdef TP_OFFLOADS
	if (verdict == TP_NEXT && tp_port_state.dispatch & TP_AFTER_FIRST &&
	    (queue = tp_select(&ctx, 0))) {
		tp_leave_metadata(&ctx);
		if (tp_enqueue(&ctx, queue))
			return XDP_REDIRECT;
	}
#endif
	return tp_go_on(&ctx, verdict);
}
#endif
