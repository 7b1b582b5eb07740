/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * TCP's sequence numbers, which decide whether a segment may change its session. One that does not
 * fit is forwarded all the same, for the ends to judge.
 *
 * The numbers lie outside the record, and the usual segment neither reads nor writes them. Sequence
 * space is cut into blocks of 64 KiB. A segment is checked if it reaches into the next block, which
 * its own header tells, so the block that each side is in is always known. It is checked too if it
 * has a SYN, FIN or RST, if its session is opening or closed, and once in each period of its expiry.
 * A sender's last data before a pause has PSH. Its end is noted, so no stale RST fits after it.
 *
 * A segment that does not fit is kept as a claim. If the other side acknowledges it, it was true: a
 * new connection has the old one's ports, or much has passed by another way.
 */
#pragma once

#include <twinpath/function.h>

#include "session_layout.h"
#include "session_tcp_layout.h"

#define TCP_BLOCK 0x10000u
/* How far a segment may be from the last, after loss or reordering. */
#define TCP_GAP (4u << 20)
/* How far an acknowledgement may lag. */
#define TCP_FLIGHT (32u << 20)

#define TCP_TICK_SHIFT 28
/* Over half a second, and less than the second after which a SYN is sent again: RFC 6298 2.1. */
#define TCP_SYN_TICKS 3

#define TCP_CONTROLS (TP_TCP_SYN | TP_TCP_FIN | TP_TCP_RST)
#define TCP_CLAIM_BY 0x40
#define TCP_STATE 0xf
#define TCP_KNOWN 0x10
#define TCP_HELD 0x20 /* balancer_snat.h's */

/* What a segment does to its session: the next state, with these. Zero changes nothing. */
enum tcp_effect {
	TCP_RENEWS = 0x10, /* without it, the state stays as it is */
	TCP_CHECK_NEXT = 0x20, /* the next segment may confirm a claim, or void it */
	TCP_SUPERSEDES = 0x40, /* it is the first of another session */
};

struct tcp_segment {
	u32 first;
	u32 end; /* a SYN and a FIN count */
	u32 ack;
	u32 flags;
};

/* All that matters of the usual segment. */
struct tcp_glance {
	u32 end; /* of its data */
	u32 signs; /* TCP_CONTROLS and TP_TCP_PSH; and high bits, if it reaches into the next block */
};

/* A segment, and the session that it has hit. */
struct tcp_check {
	struct tcp_segment segment;
	struct tcp_sequences *known;
	struct tcp_progress *own, *peer;
	u32 side;
	u32 state;
	bool one_way; /* no reply passes here */
};

/* NULL for a later fragment, and where a capture has cut the header off. */
tp_inline const struct tp_tcp *tcp_header(struct tp_ctx *ctx, const struct tp_headers *headers)
{
	if (headers->flags & TP_LATER_FRAGMENT)
		return NULL;
	return tp_data(ctx, headers->l4, sizeof(struct tp_tcp));
}

tp_inline u32 tcp_data_length(struct tp_ctx *ctx, const struct tp_tcp *tcp)
{
	return tp_headers(ctx)->end - tp_headers(ctx)->l4 - (tcp->data_offset >> 4) * 4;
}

tp_inline struct tcp_segment tcp_segment_of(struct tp_ctx *ctx, const struct tp_tcp *tcp)
{
	u32 first = tp_be32(tcp->sequence_be), flags = tcp->flags & (TCP_CONTROLS | TP_TCP_ACK);
	u32 controls = (flags / TP_TCP_SYN & 1) + (flags / TP_TCP_FIN & 1);

	return (struct tcp_segment){ first, first + tcp_data_length(ctx, tcp) + controls,
				     tp_be32(tcp->acknowledged_be), flags };
}

tp_inline bool session_is_closed(u32 state)
{
	return (state & SESSION_CLOSED) == SESSION_CLOSED;
}

tp_inline bool session_is_established(u32 state)
{
	return (state & SESSION_ESTABLISHED) == SESSION_ESTABLISHED;
}

tp_inline struct tcp_glance tcp_glance(struct tp_ctx *ctx, const struct tp_tcp *tcp)
{
	u32 first = tp_be32(tcp->sequence_be), end = first + tcp_data_length(ctx, tcp);

	return (struct tcp_glance){ end, (tcp->flags & (TCP_CONTROLS | TP_TCP_PSH)) |
						 ((first ^ end) & -TCP_BLOCK) };
}

/* Whether a segment is checked whatever its session's state. */
tp_inline bool tcp_asks_for_check(struct tcp_glance glance)
{
	return glance.signs & ~TP_TCP_PSH;
}

/*
 * Whether any other segment may go unchecked, within a period. It then leaves the state as it is. A
 * session that has had no reply may be one whose replies take another way.
 */
tp_inline bool tcp_may_skip_check(u32 state, u32 side, bool one_way)
{
	return tp_likely(session_is_established(state)) || !(state | side | one_way);
}

/* The low bits of the expiry that unchecked segments may change: a sixteenth of `timeout` at most. */
tp_inline u32 tcp_period_mask(u32 timeout)
{
	return tp_likely(timeout >= 1024) ? 63 : timeout >= 128 ? 7 : timeout >= 32;
}

/* After a segment that fits. It is assured from the client's ACK of a reply until it closes. */
tp_inline u32 tcp_next_state(u32 state, u32 side, u32 flags)
{
	if (side)
		state |= SESSION_REPLIED;
	else if (state & SESSION_REPLIED && (flags & (TP_TCP_SYN | TP_TCP_ACK)) == TP_TCP_ACK)
		state |= SESSION_ASSURED;
	if (tp_unlikely(flags & TP_TCP_FIN))
		state |= side ? SESSION_REVERSE_DONE : SESSION_FORWARD_DONE;
	if (tp_unlikely(flags & TP_TCP_RST))
		state |= SESSION_CLOSED;
	return session_is_closed(state) ? state & ~SESSION_ASSURED : state;
}

tp_inline bool tcp_within(u32 number, u32 low, u32 high)
{
	return number - low <= high - low;
}

tp_inline u32 tcp_block_end(const struct tcp_progress *side)
{
	return side->end | (TCP_BLOCK - 1);
}

/* Whether a FIN or RST with this number can be the next that its side sends. */
tp_inline bool tcp_is_next(const struct tcp_progress *side, u32 number)
{
	return tcp_within(number, side->end, tcp_block_end(side));
}

/* Or can answer an ACK, or leave a SYN or FIN uncounted. In mid-connection, that is a stale RST. */
tp_inline bool tcp_may_be_next(const struct tcp_progress *side, u32 number)
{
	return tcp_is_next(side, number) || number == side->end - 1 || number == side->acked;
}

tp_inline bool tcp_is_close(u32 number, u32 to)
{
	return tcp_within(number, to - 2 * TCP_BLOCK, to + 2 * TCP_BLOCK);
}

tp_inline bool tcp_may_acknowledge(u32 ack, u32 end)
{
	return tcp_within(ack, end - TCP_FLIGHT, end + TCP_GAP);
}

tp_inline bool tcp_is_syn(const struct tcp_segment *segment)
{
	return (segment->flags & (TP_TCP_SYN | TP_TCP_ACK | TP_TCP_RST)) == TP_TCP_SYN;
}

tp_inline void tcp_advance(u32 *number, u32 to)
{
	if ((int)(to - *number) > 0)
		*number = to;
}

/* Takes the segment's word for where its sender begins. */
tp_inline void tcp_learn_sender(const struct tcp_check *c)
{
	*c->own = (struct tcp_progress){ c->segment.end,
					 c->segment.first + (c->segment.flags / TP_TCP_SYN & 1) };
}

tp_inline void tcp_learn(const struct tcp_check *c)
{
	/* Without an ACK, any number will do that a stranger cannot guess. */
	u32 ack = c->segment.flags & TP_TCP_ACK ? c->segment.ack : ~c->segment.first;

	tcp_learn_sender(c);
	*c->peer = (struct tcp_progress){ ack, ack };
	c->known->claim_kind = 0;
	c->known->history = TCP_KNOWN;
}

tp_inline u32 tcp_claim_kind(const struct tcp_check *c)
{
	return (c->segment.flags & TCP_CONTROLS) | TCP_CLAIM_BY << c->side;
}

/* A SYN may be sent again with less data, so its claim ends with the flag. */
tp_inline u32 tcp_claim_of(const struct tcp_segment *segment)
{
	return segment->flags & TP_TCP_SYN ? segment->first + 1 : segment->end;
}

tp_inline bool tcp_repeats_claim(const struct tcp_check *c)
{
	return c->known->claim_kind == tcp_claim_kind(c) &&
	       c->known->claim == tcp_claim_of(&c->segment);
}

/* For a segment that does not fit. */
tp_inline u32 tcp_note_claim(const struct tcp_check *c, u16 tick)
{
	if (!tcp_repeats_claim(c)) {
		c->known->claim = tcp_claim_of(&c->segment);
		c->known->claim_kind = tcp_claim_kind(c);
		c->known->claimed_at = tick;
	}
	/* It could as well have opened a session that can be evicted. */
	if (!c->side && !(c->state & SESSION_ASSURED))
		return c->state | TCP_RENEWS;
	/* The other side's segments may have taken another way. */
	if (c->segment.flags == TP_TCP_ACK && tcp_is_close(c->segment.first, c->own->end))
		return c->state | TCP_RENEWS | TCP_CHECK_NEXT;
	return TCP_CHECK_NEXT;
}

/*
 * Whether the segment acknowledges a claim of the other side. One that `fits` may be the answer to a
 * stray, and so proves only a FIN, to the byte.
 */
tp_inline bool tcp_confirms(const struct tcp_check *c, bool fits)
{
	u32 kind = c->known->claim_kind, claim = c->known->claim, ack = c->segment.ack;

	if (!(kind & TCP_CLAIM_BY << !c->side) || !(c->segment.flags & TP_TCP_ACK))
		return false;
	if (kind & TP_TCP_FIN)
		return ack == claim;
	if (fits)
		return false;
	if (kind & TP_TCP_SYN || !session_is_established(c->state))
		return tcp_within(ack, claim, claim + TCP_BLOCK);
	return tcp_may_acknowledge(ack, claim);
}

/* Then goes on from the segment's numbers. */
tp_inline u32 tcp_accept_claim(const struct tcp_check *c)
{
	u32 kind = c->known->claim_kind, claim = c->known->claim;
	u32 state = kind & TP_TCP_SYN ? 0 : c->state;

	if (kind & TP_TCP_FIN)
		state |= c->side ? SESSION_FORWARD_DONE : SESSION_REVERSE_DONE;
	tcp_learn(c);
	tcp_advance(&c->peer->end, claim);
	return tcp_next_state(state | SESSION_REPLIED, c->side, c->segment.flags) | TCP_RENEWS;
}

tp_inline u32 tcp_check_reset(const struct tcp_check *c)
{
	const struct tcp_segment *segment = &c->segment;
	struct tcp_sequences *known = c->known;
	bool fits;

	/* Under direct return, the backend's challenge would not pass here. */
	if (!(known->history & TCP_KNOWN))
		fits = !(c->state & SESSION_REPLIED);
	else if (c->state == SESSION_ESTABLISHED)
		fits = c->one_way ? segment->first == c->own->end
				  : tcp_is_next(c->own, segment->first);
	else
		fits = tcp_may_be_next(c->own, segment->first) ||
		       (c->side && !(c->state & SESSION_REPLIED) && segment->flags & TP_TCP_ACK &&
			tcp_within(segment->ack, c->peer->acked, c->peer->end));
	if (!fits)
		return 0;
	if (!session_is_closed(c->state))
		known->history = (known->history & TCP_KNOWN) | c->state;
	known->claim = segment->first;
	known->claim_kind = tcp_claim_kind(c);
	return tcp_next_state(c->state, c->side, TP_TCP_RST) | TCP_RENEWS;
}

/* Whether both numbers are those of a connection that is under way. */
tp_inline bool tcp_is_near(const struct tcp_check *c)
{
	return c->segment.flags & TP_TCP_ACK &&
	       tcp_within(c->segment.first, c->own->end - TCP_GAP, c->own->end + TCP_GAP) &&
	       tcp_may_acknowledge(c->segment.ack, c->peer->end);
}

/*
 * A RST that is in the right block may still have missed. Its receiver then says where the sender
 * is (RFC 5961 3.2), or the sender goes on, and the session is as it was.
 */
tp_inline u32 tcp_check_closed(const struct tcp_check *c)
{
	struct tcp_sequences *known = c->known;
	u32 before = known->history & TCP_STATE;
	bool by_sender = known->claim_kind & TCP_CLAIM_BY << c->side;

	if (!tcp_is_near(c))
		return 0;
	if (!session_is_established(before) || c->segment.flags & TCP_CONTROLS ||
	    (by_sender ? c->segment.end : c->segment.ack) == known->claim)
		return c->state | TCP_RENEWS;
	c->peer->acked = c->segment.ack;
	known->claim_kind = 0;
	known->history = TCP_KNOWN;
	return before | TCP_RENEWS;
}

/* Whether a segment without a RST fits a session whose numbers are known. */
tp_inline bool tcp_fits(const struct tcp_check *c)
{
	const struct tcp_segment *segment = &c->segment;
	const struct tcp_progress *own = c->own, *peer = c->peer;
	bool is_established = session_is_established(c->state);

	if (tcp_is_syn(segment))
		return !c->side && !is_established && segment->first + 1 == own->acked;
	if (!(segment->flags & TP_TCP_ACK))
		return false;
	if (c->side && !(c->state & SESSION_REPLIED))
		return tcp_within(segment->ack, peer->acked,
				  segment->flags & TP_TCP_SYN ? peer->end : tcp_block_end(peer));
	if (segment->flags & TP_TCP_FIN && !tcp_may_be_next(own, segment->first) &&
	    !tcp_may_be_next(own, segment->end - 1))
		return false;
	if (segment->flags & TP_TCP_SYN &&
	    !tcp_within(segment->end, own->end - TCP_BLOCK, own->end))
		return false;
	if (c->one_way || !(c->state & SESSION_REPLIED))
		return tcp_is_close(segment->first, own->end) || tcp_is_near(c);
	/* Only who has seen a reply can assure a session. A keep-alive probe is one byte early. */
	if (!c->side && !is_established && !tcp_within(segment->ack, peer->acked, peer->end + 1))
		return false;
	return tcp_is_near(c);
}

/*
 * What the replies would have told. Whoever forges a SYN can forge its ACK, so a session is assured
 * only once data has moved. After the client's FIN nothing says when the backend is done, so the
 * session lasts while the client acknowledges.
 */
tp_inline u32 tcp_infer_state(const struct tcp_check *c)
{
	const struct tcp_segment *segment = &c->segment;

	if (segment->flags & TP_TCP_FIN || c->state & SESSION_FORWARD_DONE)
		return SESSION_FORWARD_DONE;
	if (segment->flags & TP_TCP_SYN)
		return c->state;
	if (c->state & SESSION_REPLIED &&
	    (tcp_within(segment->ack, c->peer->end + 1, c->peer->end + TCP_GAP) ||
	     tcp_within(segment->end, c->own->acked + TCP_BLOCK, c->own->acked + TCP_GAP)))
		return SESSION_ESTABLISHED;
	return c->state | SESSION_REPLIED;
}

/* Notes a segment that fits. */
tp_inline u32 tcp_accept(const struct tcp_check *c)
{
	const struct tcp_segment *segment = &c->segment;
	u32 state =
		c->one_way ? tcp_infer_state(c) : tcp_next_state(c->state, c->side, segment->flags);

	if (c->side && !(c->state & SESSION_REPLIED))
		tcp_learn_sender(c);
	tcp_advance(&c->own->end, segment->end);
	if (segment->flags & TP_TCP_ACK) {
		c->peer->acked = segment->ack;
		if (c->one_way || !(state & SESSION_REPLIED))
			c->peer->end = segment->ack;
		else
			tcp_advance(&c->peer->end, segment->ack);
	}
	/* A FIN that has overtaken data is acknowledged late. */
	if (!(c->known->claim_kind & TP_TCP_FIN))
		c->known->claim_kind = 0;
	return state | TCP_RENEWS;
}

/*
 * Whether a SYN needs a session of its own. If the backend is removed or down, it does once it has
 * come twice with no answer: one that lives would have sent an ACK, RFC 5961 4.2.
 */
tp_inline bool tcp_supersedes(const struct tcp_check *c, bool is_orphan, u16 tick)
{
	if (session_is_closed(c->state) ||
	    (!c->side && c->state & SESSION_CLOSED && !(c->state & SESSION_ASSURED)))
		return true;
	return is_orphan && tcp_repeats_claim(c) &&
	       (u16)(tick - c->known->claimed_at) >= TCP_SYN_TICKS;
}

/*
 * Whether to take the numbers of a segment that does not fit. A session has none if it is new, or
 * from a release that kept none. Under direct return, no reply could confirm a first segment.
 */
tp_inline bool tcp_is_trusted(const struct tcp_check *c)
{
	if (c->known->history & TCP_KNOWN)
		return c->one_way && !c->state;
	if (c->state & SESSION_ASSURED && c->state & SESSION_REPLIED)
		return (c->segment.flags & ~(c->one_way ? TP_TCP_FIN : 0)) == TP_TCP_ACK;
	return !(c->state & SESSION_REPLIED && tcp_is_syn(&c->segment));
}

/* Gives the effect of a segment on the session of this `life`, and notes its numbers. */
tp_inline u32 tcp_check(const struct tcp_check *c, u32 life, u16 tick)
{
	const struct tcp_segment *segment = &c->segment;
	struct tcp_sequences *known = c->known;
	bool fits;

	if (known->life != life) {
		known->claim_kind = known->history = 0;
		known->life = life;
	}
	tp_barrier();
	if (segment->flags & TP_TCP_RST)
		return tcp_check_reset(c);
	if (tcp_is_syn(segment)) {
		bool is_orphan = !c->side && known->orphaned == life;

		if (tcp_supersedes(c, is_orphan, tick))
			return TCP_SUPERSEDES;
		if (is_orphan)
			return tcp_note_claim(c, tick);
	}
	if (session_is_closed(c->state))
		return known->history & TCP_KNOWN ? tcp_check_closed(c) : 0;
	fits = known->history & TCP_KNOWN && tcp_fits(c);
	tp_barrier();
	if (tcp_confirms(c, fits))
		return tcp_accept_claim(c);
	if (!fits) {
		if (!tcp_is_trusted(c))
			return tcp_note_claim(c, tick);
		tcp_learn(c);
		if (c->one_way && !c->state)
			return TCP_RENEWS;
	}
	tp_barrier();
	return tcp_accept(c);
}
