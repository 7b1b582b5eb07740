/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The user engine, around the function in TP_SOURCE. TP_SYMBOL is all that it exports. */
#include TP_SOURCE

tp_inline struct tp_ctx tp_context(const struct tp_instance *instance, struct tp_batch *batch,
				   struct tp_frame *frame)
{
	return (struct tp_ctx){ instance, batch, frame, batch->lane, &frame->packet, batch->owner };
}

static void tp_run(const struct tp_instance *restrict instance, struct tp_batch *batch)
{
	u32 count = batch->active_count, kept = 0;

	for (u32 i = 0; tp_steps.find && i < count; i++) {
		struct tp_ctx ctx = tp_context(instance, batch, batch->active[i]);

		tp_steps.find(&ctx);
	}
	for (u32 round = 0; round != tp_steps.rounds; round++) {
		struct tp_ctx any = tp_context(instance, batch, batch->frames);

		if (tp_steps.needs_round && !tp_steps.needs_round(&any, round))
			break;
		for (u32 i = 0; i < count; i++) {
			struct tp_ctx ctx = tp_context(instance, batch, batch->active[i]);

			tp_steps.ahead(&ctx, round);
		}
	}
	for (u32 i = 0; i < count; i++) {
		struct tp_frame *frame = batch->active[i];
		struct tp_ctx ctx = tp_context(instance, batch, frame);
		enum tp_verdict verdict = tp_steps.act(&ctx);

		frame->verdict = verdict;
		batch->active[kept] = frame;
		kept += verdict == TP_NEXT;
	}
	batch->active_count = kept;
}

#define TP_ARRAY_ADDRESS(slot) &TP_ARRAY_INFO(slot)

const struct tp_function TP_SYMBOL = {
	.run = tp_run,
	.settings_size = &tp_settings_size,
	.arrays = { TP_ARRAY_SLOTS(TP_ARRAY_ADDRESS) },
	.counters = tp_counter_info,
};
