/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The user engine, around the function in TP_SOURCE. TP_SYMBOL is all that it exports. */
#include TP_SOURCE

/* Each pass is a function, and so has all the registers for its own loop. */
#define TP_PASS __attribute__((noinline)) static void

TP_PASS tp_pass_find(const struct tp_instance *restrict instance, struct tp_batch *batch)
{
	struct tp_frame **end = batch->active + batch->active_count;

	for (struct tp_frame **frame = batch->active; frame != end; frame++) {
		struct tp_ctx ctx = tp_context(instance, batch, *frame);

		tp_steps.find(&ctx);
	}
}

tp_inline void tp_round(const struct tp_instance *instance, struct tp_batch *batch, u32 round)
{
	struct tp_frame **end = batch->active + batch->active_count;

	for (struct tp_frame **frame = batch->active; frame != end; frame++) {
		struct tp_ctx ctx = tp_context(instance, batch, *frame);

		tp_steps.ahead(&ctx, round);
	}
}

/* The first round mostly does other work than the rest, so it is compiled for itself. */
TP_PASS tp_pass_ahead(const struct tp_instance *restrict instance, struct tp_batch *batch)
{
	struct tp_ctx any = tp_context(instance, batch, batch->frames);

	for (u32 round = 0; round != tp_steps.rounds; round++) {
		if (tp_steps.needs_round && !tp_steps.needs_round(&any, round))
			break;
		if (round)
			tp_round(instance, batch, round);
		else
			tp_round(instance, batch, 0);
	}
}

TP_PASS tp_pass_act(const struct tp_instance *restrict instance, struct tp_batch *batch)
{
	struct tp_frame **end = batch->active + batch->active_count, **kept = batch->active;

	for (struct tp_frame **at = batch->active; at != end; at++) {
		struct tp_frame *frame = *at;
		struct tp_ctx ctx = tp_context(instance, batch, frame);
		enum tp_verdict verdict = tp_steps.act(&ctx);

		frame->verdict = verdict;
		*kept = frame;
		kept += verdict == TP_NEXT;
	}
	batch->active_count = kept - batch->active;
}

static void tp_run(const struct tp_instance *instance, struct tp_batch *batch)
{
	if (tp_steps.find)
		tp_pass_find(instance, batch);
	if (tp_steps.rounds)
		tp_pass_ahead(instance, batch);
	tp_pass_act(instance, batch);
}

#define TP_ARRAY_ADDRESS(slot) &TP_ARRAY_INFO(slot)

const struct tp_function TP_SYMBOL = {
	.run = tp_run,
	.settings_size = &tp_settings_size,
	.arrays = { TP_ARRAY_SLOTS(TP_ARRAY_ADDRESS) },
	.counters = tp_counter_info,
	.more_rows = &tp_more_rows,
};
