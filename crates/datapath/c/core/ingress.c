/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Ingress as a stage of the user engine. The kernel engine has it inside the first function. */
#include "early.h"

#include "account.h"

/* Nothing tells whether the driver had room for metadata, so it is known by its mark. */
tp_inline int tp_take_metadata_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_headers *headers = tp_headers(ctx);
	struct tp_flow *flow = &headers->flow;
	const struct tp_frame *frame = ctx->frame;
	struct tp_metadata *metadata;

	if (!(tp_stage(ctx)->flags & TP_STAGE_METADATA) ||
	    frame->start - frame->floor < (long)sizeof(*metadata))
		return false;
	metadata = (struct tp_metadata *)frame->start - 1;
	if (metadata->mark != tp_stage(ctx)->reinject_mark)
		return false;
	/* The buffer will be used again. */
	metadata->mark = 0;
	*flow = (struct tp_flow){ .word = metadata->flow_word };
	__builtin_memcpy((u8 *)headers + offsetof(struct tp_headers, l3), metadata->rest,
			 sizeof(metadata->rest));
	if (flow->family == 4) {
		const struct tp_ipv4 *ip = tp_data(ctx, headers->l3, sizeof(*ip));

		if (!ip)
			return false;
		flow->src.word[0] = ip->src_be;
		flow->dst.word[0] = ip->dst_be;
	} else if (flow->family == 6) {
		const struct tp_ipv6 *ip = tp_data(ctx, headers->l3, sizeof(*ip));

		if (!ip)
			return false;
		flow->src = (struct tp_addr){ { ip->src_be[0], ip->src_be[1] } };
		flow->dst = (struct tp_addr){ { ip->dst_be[0], ip->dst_be[1] } };
	}
	ctx->cpu_slot->totals[tp_stage(ctx)->port].preparsed++;
	return true;
}
TP_COLD(tp_take_metadata, tp_take_metadata_body);

tp_inline enum tp_verdict ingress_act(struct tp_ctx *ctx)
{
	u32 length = tp_length(ctx) + ctx->frame->missing;
	bool is_parsed = tp_parse_fast(ctx, length);
	enum tp_fault fault = TP_SOUND;

	if (tp_likely(is_parsed) || !tp_take_metadata(ctx, 0))
		fault = tp_ingress_after(ctx, length, is_parsed);
	ctx->packet->port = tp_stage(ctx)->port;
	if (tp_unlikely(fault)) {
		tp_account_fault(tp_totals(ctx->cpu_slot, ctx->packet), fault);
		return TP_DROP;
	}
	if (tp_likely(is_parsed) || !tp_lacks_its_first(ctx) || tp_hold(ctx, 0) != true)
		return TP_NEXT;
	tp_headers(ctx)->flags = 0;
	return TP_HELD;
}

TP_FUNCTION(.act = ingress_act);
