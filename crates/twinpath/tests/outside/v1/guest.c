/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The BPF half of a function built outside. The native half is engines/native.c. */

/* The program that this is linked into has counters under the usual name. */
#define tp_counters tp_outside_counters

#include "checked.h"

__attribute__((error("only built-in functions can have the step `outbound`"))) void tp_refuse(void);

int tp_outside_run(struct xdp_md *md, void *packet, void *lane)
{
	struct tp_ctx ctx = { .md = md, .lane = lane, .packet = packet };

	if (tp_steps.outbound)
		tp_refuse();
	if (tp_steps.find)
		tp_steps.find(&ctx);
	return tp_steps.act(&ctx);
}
