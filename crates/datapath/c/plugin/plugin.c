/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Either engine around the author's file, TP_AUTHOR, as around a built-in function. That file comes
 * last, so that its macros cannot change the engine.
 */
#include <twinpath/function.h>
#ifdef __bpf__
#include "../core/dispatch.h"
#include "../core/reparse.h"
#endif

tp_inline struct tp_steps tp_author_steps(void);

__attribute__((error("only built-in functions can have the step `outbound`"))) void tp_refuse(void);

/* A verdict that is not a function's to give is a drop. */
tp_inline enum tp_verdict tp_checked_act(struct tp_ctx *ctx)
{
	u32 verdict = tp_author_steps().act(ctx);

	if (tp_unlikely(verdict > TP_BOUNCE))
		return TP_DROP;
#ifdef __bpf__
	u32 missing = tp_stage(ctx)->flags & TP_STAGE_REPLAY ? tp_port_state.replay_missing : 0;

	if (tp_author_steps().outbound)
		tp_refuse();
	/* From here the verifier need not know what the plugin did. */
	tp_barrier();
	return tp_reparse(ctx, tp_length(ctx) + missing, verdict);
#else
	/* core/reparse.c follows as a stage of its own. */
	return verdict;
#endif
}

tp_inline struct tp_steps tp_checked_steps(void)
{
	struct tp_steps steps = tp_author_steps();

	steps.act = tp_checked_act;
	return steps;
}

#define tp_steps tp_checked_steps()
#define TP_SOURCE <twinpath/function.h>
#ifdef __bpf__
#include "../engines/xdp.c"
#include "prelude.h"
#else
#define TP_SYMBOL tp_plugin
#include "../engines/native.c"
#endif
#undef tp_steps

#include TP_AUTHOR

tp_inline struct tp_steps tp_author_steps(void)
{
	return tp_steps;
}
