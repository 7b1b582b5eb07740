/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * What NAT knows. All but `host` hold the records of session.h, with the inside as side 0.
 *
 *	sessions	a flow, as the inside and the outside see it
 *	mappings	an inside address and port, and the outside ones that all its flows have
 *	forwards	likewise, from the configuration
 *	tickets		an inside address and a number below the cap; a mapping holds one
 *	fragments	a fragmented packet's id, on either side
 *
 * A table lets no two records share a key, so an insert is all that it takes to allocate a port.
 */
#pragma once

#include <twinpath/trie.h>

#include "nat_layout.h"
#include "conntrack/session_icmp.h"
#include "conntrack/session_ports.h"
#include "conntrack/session_fast_path.h"

enum {
	TABLE_FULL,
	TABLE_CONTENDED,
	NO_FREE_PORT,
	AT_CAP,
	NO_MAPPING,
	FILTERED,
	UNTRANSLATABLE,
	FORGED,
	BAD_ERROR,
	NO_FRAGMENT_ID,
	SESSIONS_OPENED,
	MAPPINGS_MADE,
	ERRORS_TRANSLATED,
	HAIRPINNED,
	STRAY_FRAGMENTS,
	FRAGMENTS_RENUMBERED,
	PORTS_RECLAIMED,
	PEER_IN_USE,
};

TP_COUNTERS([TABLE_FULL] = TP_DROPS("table_full"), [TABLE_CONTENDED] = TP_DROPS("table_contended"),
	    [NO_FREE_PORT] = TP_DROPS("no_free_port"), [AT_CAP] = TP_DROPS("host_at_cap"),
	    [NO_MAPPING] = TP_DROPS("no_mapping"), [FILTERED] = TP_DROPS("filtered"),
	    [UNTRANSLATABLE] = TP_DROPS("untranslatable"), [FORGED] = TP_DROPS("forged_source"),
	    [BAD_ERROR] = TP_DROPS("bad_icmp_error"), [NO_FRAGMENT_ID] = TP_DROPS("no_fragment_id"),
	    [SESSIONS_OPENED] = TP_COUNTS("sessions_opened"),
	    [MAPPINGS_MADE] = TP_COUNTS("mappings_made"),
	    [ERRORS_TRANSLATED] = TP_COUNTS("icmp_errors_translated"),
	    [HAIRPINNED] = TP_COUNTS("hairpinned"),
	    [STRAY_FRAGMENTS] = TP_COUNTS("fragments_without_first"),
	    [FRAGMENTS_RENUMBERED] = TP_COUNTS("fragments_renumbered"),
	    [PORTS_RECLAIMED] = TP_COUNTS("ports_reclaimed"),
	    [PEER_IN_USE] = TP_DROPS("peer_in_use"));

/* How a step ends. TP_COLD's failure is a drop. */
enum nat_outcome {
	NAT_DROPPED = -1,
	NAT_NOT_OURS,
	NAT_DONE,
};

/* The state of loops is here, where the verifier does not tell its many values apart. */
struct scratch {
	struct session_work session;
	struct tp_flow key; /* of the packet, or of the replies to its quote; translated in steps */
	u64 before; /* from session_touch() */
	u32 now;
	u32 sender_be; /* as the packet arrived */
	u32 outside_be; /* the address of a new mapping */
	u32 ticket; /* its ticket, from 1 */
	u32 cursor; /* of a search for a port or a ticket */
	u32 stride;
	u32 until; /* for a lease */
	u16 best_port_be; /* whose mapping would give way first */
	bool is_error;
	bool is_shared; /* the host has `outside_be` too */
	bool is_for_pool;
	bool went_out; /* the source has been translated */
};

TP_SCRATCH(struct scratch);
TP_SETTINGS(struct nat_settings);
SESSION_TABLE(sessions, session_key_ipv4, SESSION_BY_CLIENT);
SESSION_TABLE(mappings, session_key_ipv4, SESSION_BY_CLIENT);
SESSION_TABLE(forwards, session_key_ipv4, SESSION_UNSHARED);
SESSION_TABLE(tickets, session_key_ipv4, SESSION_BY_CLIENT);
SESSION_TABLE(fragments, session_key_ipv4, SESSION_UNSHARED);
SESSION_TCP(sessions, false);
/* The host's own addresses, as destinations. */
TP_TABLE(host, 1, tp_plain_key);
/* A bit for each port that NAT may take on one of those. */
TP_ARRAY(spare_ports, u64);
TP_ARRAY(realms, struct tp_trie_slot);
TP_ARRAY(pool, struct nat_address);

/* name(ctx, 0) looks `other` up, into `hit`. */
#define NAT_LOOKUP(name, table)                                             \
	tp_inline int name##_body(struct tp_ctx *ctx, u64 unused)           \
	{                                                                   \
		struct scratch *s = tp_scratch(ctx);                        \
		return session_get(ctx, &table, &s->session.other, s->now); \
	}                                                                   \
	TP_COLD(name##_cold, name##_body);                                  \
	tp_inline bool name(struct tp_ctx *ctx)                             \
	{                                                                   \
		return name##_cold(ctx, 0) == true;                         \
	}                                                                   \
	_Static_assert(1, "")

NAT_LOOKUP(nat_find_session, sessions);
NAT_LOOKUP(nat_find_mapping, mappings);
NAT_LOOKUP(nat_find_any_forward, forwards);
NAT_LOOKUP(nat_find_ticket, tickets);
NAT_LOOKUP(nat_find_fragment, fragments);

tp_inline bool nat_find_forward(struct tp_ctx *ctx)
{
	return tp_settings(ctx)->has_forwards && nat_find_any_forward(ctx);
}

/* Makes `other` the key of one end of a mapping, which has nobody at its other end. */
tp_inline void nat_ask_inside(struct tp_ctx *ctx, u8 protocol, u32 address_be, u16 port_be)
{
	tp_scratch(ctx)->session.other =
		(struct tp_flow){ .src = { { address_be } },
				  .word = tp_flow_word(port_be, protocol, 4, 0, true) };
}

tp_inline void nat_ask_outside(struct tp_ctx *ctx, u8 protocol, u32 address_be, u16 port_be)
{
	tp_scratch(ctx)->session.other =
		(struct tp_flow){ .dst = { { address_be } },
				  .word = tp_flow_word((u32)port_be << 16, protocol, 4, 0, true) };
}

tp_inline int nat_host_has_body(struct tp_ctx *ctx, u64 address_be)
{
	struct session_work *work = &tp_scratch(ctx)->session;

	nat_ask_outside(ctx, 0, address_be, 0);
	tp_table_place(ctx, &host, &work->other, &work->place);
	return tp_table_find(ctx, &host, &work->other, &work->place, &work->hit);
}
TP_COLD(nat_host_has, nat_host_has_body);

tp_inline bool nat_is_spare(struct tp_ctx *ctx, u16 port)
{
	const u64 *bits = spare_ports_at(ctx, port / 64);

	return bits && tp_load(bits) >> port % 64 & 1;
}

/* Drafts a record that hides the source of `key` behind `address_be` and `port_be`. */
tp_inline void nat_draft(struct tp_ctx *ctx, const struct tp_flow *key, u32 address_be, u16 port_be,
			 u32 state, u32 expiry)
{
	struct scratch *s = tp_scratch(ctx);
	struct tp_record *draft = &s->session.insert.draft;
	struct tp_flow reverse = tp_flow_reverse(key);

	session_draft(draft, key, &reverse, state, expiry);
	session_set_source(draft, address_be);
	session_set_source_port(draft, port_be);
	s->session.insert.now = s->now;
}

tp_inline enum nat_outcome nat_drop(struct tp_ctx *ctx, u32 reason)
{
	tp_count(ctx, reason);
	return NAT_DROPPED;
}

/* For an insert that ended in TP_FULL or TP_CONTENDED. */
tp_inline enum nat_outcome nat_no_room(struct tp_ctx *ctx, enum tp_insert_result result)
{
	return nat_drop(ctx, result == TP_FULL ? TABLE_FULL : TABLE_CONTENDED);
}
