/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * A tracked connection in one record of a table, found from either direction.
 *
 *	side 0: client  -> service	the side that began it
 *	side 1: backend -> source	the replies
 *
 * A packet of either side is translated into the reply of the other. The backend is the service
 * unless the destination is translated, and the source is the client unless that is.
 *
 * A record has room for three IPv6 addresses. A source of its own lies beside the client for IPv4.
 * For IPv6 it is one of the table's aliases, and the record has its number.
 */
#pragma once

#include <twinpath/table_insert.h>

#include "session_layout.h"

/* The words of a record. */
enum {
	SESSION_CLIENT = 0,
	SESSION_SOURCE = 1, /* IPv4 with SESSION_OWN_SOURCE only */
	SESSION_SERVICE = 2,
	SESSION_NOTE = SESSION_NOTE_WORD, /* likewise: the function's own */
	SESSION_BACKEND = 4,
	SESSION_PORTS = 6
};

/* Its kind is the protocol and these. With both, the protocol is SESSION_ALIAS_TCP and a number. */
#define SESSION_OWN_SOURCE 0x100
#define SESSION_IPV6 0x200
#define SESSION_ALIAS_TCP TP_TABLE_ALIASES

/* The protocol and the family, 4 or 6, are already side by side in a kind. */
tp_inline u64 session_word(const struct tp_record *record, u32 kind, u32 side)
{
	u64 ports = record->word[SESSION_PORTS];

	return (u64)kind << 32 | tp_flow_word(side ? ports >> 32 : ports, 0, 4, 0, true);
}

/* The key of a record without SESSION_OWN_SOURCE. */
tp_inline struct tp_flow session_key_narrow(struct tp_ctx *ctx, const struct tp_table *table,
					    const struct tp_record *record, u32 side)
{
	const u64 *word = record->word;
	u32 kind = tp_control_kind(record->control);

	if (side)
		return (struct tp_flow){ { { word[SESSION_BACKEND], word[SESSION_BACKEND + 1] } },
					 { { word[SESSION_CLIENT], word[SESSION_CLIENT + 1] } },
					 { session_word(record, kind, 1) } };
	return (struct tp_flow){ { { word[SESSION_CLIENT], word[SESSION_CLIENT + 1] } },
				 { { word[SESSION_SERVICE], word[SESSION_SERVICE + 1] } },
				 { session_word(record, kind, 0) } };
}

/* The key of an IPv4 record with it. */
tp_inline struct tp_flow session_key_ipv4(struct tp_ctx *ctx, const struct tp_table *table,
					  const struct tp_record *record, u32 side)
{
	const u64 *word = record->word;
	u32 protocol = (u8)tp_control_kind(record->control);

	if (side)
		return (struct tp_flow){ { { word[SESSION_BACKEND] } },
					 { { word[SESSION_SOURCE] } },
					 { session_word(record, protocol, 1) } };
	return (struct tp_flow){ { { word[SESSION_CLIENT] } },
				 { { word[SESSION_SERVICE] } },
				 { session_word(record, protocol, 0) } };
}

/* All ones if `kind` has `bit`. Hidden, or the compiler would make a branch of its use. */
tp_inline u64 session_mask(u32 kind, u32 bit)
{
	u64 mask = kind / bit & 1;

	tp_opaque(mask);
	return -mask;
}

/*
 * The key of any record. It chooses by masks: Linux 6.1 would verify the rest of an insert anew for
 * each way through branches here.
 */
tp_inline struct tp_flow session_key(struct tp_ctx *ctx, const struct tp_table *table,
				     const struct tp_record *record, u32 side)
{
	const u64 *word = record->word;
	u32 kind = tp_control_kind(record->control);
	u64 own = session_mask(kind, SESSION_OWN_SOURCE);
	u64 own6 = own & session_mask(kind, SESSION_IPV6), own4 = own ^ own6;
	u32 protocol = TP_UDP ^ ((TP_UDP ^ TP_TCP) & session_mask(kind, SESSION_ALIAS_TCP));
	u32 plain = (kind & ~SESSION_OWN_SOURCE) ^ (((u8)kind ^ protocol) & own6);
	const struct tp_table_head *head;
	const u64 *alias = word;

	if (!side)
		return (struct tp_flow){
			{ { word[SESSION_CLIENT], word[SESSION_CLIENT + 1] & ~own4 } },
			{ { word[SESSION_SERVICE], word[SESSION_SERVICE + 1] & ~own4 } },
			{ session_word(record, plain, 0) }
		};
	head = table->head(ctx, 0);
	if (head) {
		/* Or the compiler adds to the pointer before it has checked it. */
		tp_opaque(head);
		alias = head->aliases[kind % TP_TABLE_ALIASES].word;
	}
	return (struct tp_flow){ { { word[SESSION_BACKEND], word[SESSION_BACKEND + 1] & ~own4 } },
				 { { (word[SESSION_CLIENT] & ~own) | (word[SESSION_SOURCE] & own4) |
					     (alias[0] & own6),
				     (word[SESSION_CLIENT + 1] & ~own) | (alias[1] & own6) } },
				 { session_word(record, plain, 1) } };
}

/* Of `reverse`, only the source and the ports count: it goes to the client. */
tp_inline void session_draft(struct tp_record *draft, const struct tp_flow *forward,
			     const struct tp_flow *reverse, u32 state, u32 expiry)
{
	u32 kind = forward->protocol | (forward->family == 6 ? SESSION_IPV6 : 0);

	__builtin_memcpy(&draft->word[SESSION_CLIENT], &forward->src, sizeof(forward->src));
	__builtin_memcpy(&draft->word[SESSION_SERVICE], &forward->dst, sizeof(forward->dst));
	__builtin_memcpy(&draft->word[SESSION_BACKEND], &reverse->src, sizeof(reverse->src));
	draft->word[SESSION_PORTS] = (u32)forward->word | reverse->word << 32;
	draft->control = tp_control(kind, state, expiry);
}

/*
 * Hides a draft's client behind `source`, once: an IPv4 address as it is in a packet, or for IPv6,
 * which must be TCP or UDP, the number of an alias. Table::source() in Rust gives either.
 */
tp_inline void session_set_source(struct tp_record *draft, u32 source)
{
	u32 kind = tp_control_kind(draft->control);

	if (kind & SESSION_IPV6)
		kind = SESSION_IPV6 | ((u8)kind == TP_TCP ? SESSION_ALIAS_TCP : 0) |
		       source % TP_TABLE_ALIASES;
	else
		draft->word[SESSION_SOURCE] = source;
	draft->control = (u64)(kind | SESSION_OWN_SOURCE) << 32 | (u32)draft->control;
}

/* The port that the backend sees as the client's. */
tp_inline u16 session_source_port(const struct tp_record *record)
{
	return record->word[SESSION_PORTS] >> 48;
}

tp_inline void session_set_source_port(struct tp_record *draft, u16 port_be)
{
	draft->word[SESSION_PORTS] = draft->word[SESSION_PORTS] << 16 >> 16 | (u64)port_be << 48;
}
