/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * Translations that wait for Linux to have had the packet.
 *
 * Linux is to see what it would under its own NAT: the new destination, and the old source. So
 * slow_path.h gives a packet its source back and leaves a record, by which postrouting.c translates
 * it again as it leaves. Neither knows which function made the translation.
 *
 * A record's key is a flow as Linux has it, and its value the source and the ports that it is to
 * get. An ICMP error goes by the reverse of the flow that it quotes.
 */
#pragma once

#include <twinpath/quote.h>
#include <twinpath/rewrite.h>
#include <twinpath/table_insert.h>

#include "egress_layout.h"

/* Linux holds a packet for three seconds while it resolves a neighbour. */
#define DEFERRED_SECONDS 8

/* The words of a record. The last has the key's ports, and above them the new ones. */
enum {
	DEFERRED_SRC = 0,
	DEFERRED_DST = 2,
	DEFERRED_VALUE = 4,
	DEFERRED_PORTS = 6
};

/* Its kind is the protocol and these. */
#define DEFERRED_OWN 0x100 /* for the errors and resets with which Linux answers a packet */
#define DEFERRED_IPV6 0x200

/*
 * A state: the packet is for direct return. The value is its service, in the place of the backend
 * that it is addressed to, and the tunnel's MTU. The tunnel's source has a record of its own. If the
 * packet is addressed to a stand-in, its flow with DEFERRED_OWN has the backend.
 */
#define DEFERRED_WRAP 2

/* At the start of the scratch. */
struct deferred_work {
	struct tp_insert insert;
	struct tp_flow seen; /* by Linux */
	struct tp_flow sent;
	struct tp_headers quoted;
};

_Static_assert(sizeof(struct deferred_work) <= TP_SCRATCH_BYTES, "");

tp_inline struct deferred_work *deferred_work(struct tp_ctx *ctx)
{
	return (struct deferred_work *)ctx->packet->scratch;
}

tp_inline struct tp_flow deferred_key(const struct tp_record *record, u32 side)
{
	const u64 *word = record->word;
	u32 kind = tp_control_kind(record->control);

	return (struct tp_flow){ { { word[DEFERRED_SRC], word[DEFERRED_SRC + 1] } },
				 { { word[DEFERRED_DST], word[DEFERRED_DST + 1] } },
				 { (u64)kind << 32 |
				   tp_flow_word(word[DEFERRED_PORTS], 0, 4, 0, false) } };
}

TP_TABLE(deferred, 1, deferred_key);

/* Gives the draft a key. `own` is DEFERRED_OWN or zero. */
tp_inline struct tp_record *deferred_draft(struct tp_ctx *ctx, const struct tp_flow *flow, u32 own)
{
	struct tp_record *draft = &deferred_work(ctx)->insert.draft;

	__builtin_memcpy(&draft->word[DEFERRED_SRC], flow, 2 * sizeof(flow->src));
	draft->word[DEFERRED_PORTS] = (u32)flow->word;
	/* Of 4 and 6, only 6 reaches that bit. */
	draft->control =
		tp_control(flow->protocol | own | (flow->family << 8 & DEFERRED_IPV6), 0, 0);
	return draft;
}

/* The key of the record that has the source of the tunnel to the destination of `flow`. */
tp_inline struct tp_flow deferred_tunnel(const struct tp_flow *flow)
{
	return (struct tp_flow){ .dst = flow->dst, .word = tp_flow_word(0, 0, flow->family, 0, 0) };
}

/*
 * Linux cannot route a packet to a backend of the other IP version. It routes this address out of the
 * same interface instead. Its last byte, the `tag`, keeps a client's flows to two services apart.
 */
tp_inline struct tp_addr deferred_stand_in(u8 family, u32 ifindex, u8 tag)
{
	u64 low = tp_be32((u32)(u16)ifindex << 8 | tag);

	return (struct tp_addr){ { family == 4 ? low : EGRESS_STAND_IN_PREFIX,
				   family == 4 ? 0 : low << 32 } };
}

/* Gives 1 if a record has the draft's key. It is then in `insert.other`. */
tp_inline int deferred_find_body(struct tp_ctx *ctx, u64 unused)
{
	struct tp_insert *work = &deferred_work(ctx)->insert;

	work->key[0] = deferred_key(&work->draft, 0);
	work->now = tp_now_seconds(ctx);
	tp_table_place(ctx, &deferred, &work->key[0], &work->place[0]);
	return tp_table_get(ctx, &deferred, &work->key[0], &work->place[0], work->now,
			    &work->other);
}
TP_COLD(deferred_find, deferred_find_body);

/* Gives 1 if the packet is an error with a quote, and puts the reverse of that flow into `seen`. */
tp_inline int deferred_read_quote_body(struct tp_ctx *ctx, u64 unused)
{
	struct deferred_work *work = deferred_work(ctx);

	if (!tp_parse_quote(ctx, &work->quoted))
		return false;
	work->seen = tp_flow_reverse(&work->quoted.flow);
	return true;
}
TP_COLD(deferred_read_quote, deferred_read_quote_body);

/* Makes the packet one of the flow `sent`, or with `is_error` an error about its replies. */
tp_inline int deferred_rewrite_body(struct tp_ctx *ctx, u64 is_error)
{
	struct deferred_work *work = deferred_work(ctx);
	struct tp_flow *to = &work->insert.key[1];

	if (is_error) {
		*to = tp_flow_reverse(&work->sent);
		tp_barrier();
		tp_rewrite_icmp_error(ctx, &work->quoted, to);
	} else {
		tp_rewrite_any(ctx, &work->sent);
	}
	return 0;
}
TP_COLD(deferred_rewrite, deferred_rewrite_body);
