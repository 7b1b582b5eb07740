/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the kernel engine runs for a function built outside. kernel/splice.rs puts that into it. */
#include <twinpath/function.h>

#include "../core/dispatch.h"
#include "../core/reparse.h"
#include "frozen.h"

/* The linker replaces it. */
__attribute__((noinline, weak)) int tp_outside_run(struct xdp_md *md, void *packet, void *lane)
{
	return TP_DROP;
}

tp_inline enum tp_verdict outside_call(struct tp_ctx *ctx)
{
	register u64 verdict asm("r0");
	register void *md asm("r1") = ctx->md;
	register void *packet asm("r2") = ctx->packet;
	register void *lane asm("r3") = &ctx->lane->number;

	/* The function's code takes the place of this call, so no register is saved. */
	asm volatile("call tp_outside_run"
		     : "=r"(verdict), "+r"(md), "+r"(packet), "+r"(lane)
		     :
		     : "r4", "r5", "r6", "r7", "r8", "r9", "memory");
	__builtin_assume((u32)verdict <= TP_BOUNCE);
	return verdict;
}

tp_inline enum tp_verdict outside_act(struct tp_ctx *ctx)
{
	enum tp_verdict verdict = outside_call(ctx);
	u32 missing = tp_stage(ctx)->flags & TP_STAGE_REPLAY ? tp_port_state.replay_missing : 0;

	return tp_reparse(ctx, tp_length(ctx) + missing, verdict);
}

TP_FUNCTION(.act = outside_act);
