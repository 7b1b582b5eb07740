/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * The last step at TC egress, on a host that has IPsec policies. Linux has judged a packet before
 * its translation there, and a policy may protect what it has become.
 */
#include "egress_counters.h"
#include "ipsec.h"

tp_inline enum tp_verdict ipsec_outbound(struct tp_ctx *ctx)
{
	*ipsec_flow(ctx) = *tp_flow(ctx);
	/* So that this step does not run again. */
	tp_headers(ctx)->flags &= ~TP_REWRITTEN;
	return ipsec_protects(ctx, IPSEC_OUT) ? tp_drop(ctx, IPSEC_REQUIRED) : TP_NEXT;
}

TP_FUNCTION(.outbound = ipsec_outbound);
