/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What both engines do with a verdict. */
#pragma once

#include <twinpath/function.h>

/* The verdict of the user engine's ingress after tp_hold(). The frame is counted when it has run. */
#define TP_HELD (TP_PUNTED + 1)

/* Whether the egress stage has work with a packet that the functions are done with. */
tp_inline bool tp_needs_egress(struct tp_packet *packet, enum tp_verdict verdict)
{
	if (verdict == TP_DROP)
		return false;
	/* With TP_FOR_LINUX, that verdict only skips the rest of the chain. */
	if (verdict == TP_BOUNCE && !(packet->headers.flags & TP_FOR_LINUX)) {
		packet->headers.flags |= TP_BOUNCED;
		return packet->headers.flags & TP_PARTIAL_CHECKSUM;
	}
	return packet->headers.flags &
	       (TP_REWRITTEN | TP_ROUTE | TP_UNSERVED | TP_LOOKALIKE | TP_PARTIAL_CHECKSUM);
}

tp_inline struct tp_totals *tp_totals(struct tp_cpu_slot *cpu_slot, const struct tp_packet *packet)
{
	return &cpu_slot->totals[packet->port];
}

/* Counts a packet's last verdict. TP_NEXT now means Linux. */
tp_inline void tp_account(struct tp_totals *totals, const struct tp_packet *packet,
			  enum tp_verdict verdict)
{
	if (verdict == TP_DROP || packet->headers.flags & TP_REPLACED)
		totals->dropped++;
	else if (verdict != TP_NEXT)
		totals->forwarded++;
	else if (packet->headers.flags & TP_REWRITTEN)
		totals->forwarded++, totals->delivered++;
	else
		totals->passed++;
}

tp_inline void tp_account_fault(struct tp_totals *totals, u64 fault)
{
	tp_opaque(fault);
	if (fault < TP_FAULTS)
		totals->malformed[fault]++;
}
