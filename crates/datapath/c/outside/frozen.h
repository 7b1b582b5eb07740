/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/*
 * What built functions know of the structs that they share with this program. If one of these
 * fails, users' files would break: undo the change, and add at the end of the struct instead.
 *
 * They also hold table.h's protocol and tp_hash_flow(), which no assertion can pin. The tests in
 * crates/twinpath/tests/outside/interface.rs run version 1 of those against the present ones.
 */
#pragma once

#include <twinpath/platform/batch.h>
#include <twinpath/table.h>

#define TP_FROZEN(condition) _Static_assert(condition, "built functions depend on this")
#define TP_FROZEN_FIELD(type, field, offset, size)          \
	TP_FROZEN(offsetof(struct type, field) == offset && \
		  sizeof(((struct type *)0)->field) == size)

TP_FROZEN_FIELD(tp_flow, src, 0, 16);
TP_FROZEN_FIELD(tp_flow, dst, 16, 16);
TP_FROZEN_FIELD(tp_flow, sport_be, 32, 2);
TP_FROZEN_FIELD(tp_flow, dport_be, 34, 2);
TP_FROZEN_FIELD(tp_flow, protocol, 36, 1);
TP_FROZEN_FIELD(tp_flow, family, 37, 1);
TP_FROZEN_FIELD(tp_flow, icmp_type, 38, 1);
TP_FROZEN_FIELD(tp_flow, known, 39, 1);

TP_FROZEN_FIELD(tp_headers, flow, 0, 40);
TP_FROZEN_FIELD(tp_headers, l3, 40, 2);
TP_FROZEN_FIELD(tp_headers, l4, 42, 2);
TP_FROZEN_FIELD(tp_headers, flags, 44, 4);
TP_FROZEN_FIELD(tp_headers, end, 48, 4);

TP_FROZEN_FIELD(tp_packet, headers, 0, 56);
TP_FROZEN_FIELD(tp_packet, port, 56, 1);
TP_FROZEN_FIELD(tp_packet, scratch, 64, 512);
TP_FROZEN_FIELD(tp_packet, arrived, 576, 40);
TP_FROZEN_FIELD(tp_packet, now_ns, 616, 8);

TP_FROZEN_FIELD(tp_frame, start, 0, 8);
TP_FROZEN_FIELD(tp_frame, end, 8, 8);
TP_FROZEN_FIELD(tp_frame, floor, 16, 8);
TP_FROZEN_FIELD(tp_frame, verdict, 28, 4);
TP_FROZEN_FIELD(tp_frame, tx_queue, 32, 4);

TP_FROZEN_FIELD(tp_table_head, seed, 0, 80);
TP_FROZEN_FIELD(tp_table_head, buckets, 80, 4);
TP_FROZEN_FIELD(tp_table_head, records, 84, 4);
TP_FROZEN_FIELD(tp_table_head, tag_mask, 88, 4);
TP_FROZEN_FIELD(tp_table_head, stride, 92, 4);
TP_FROZEN_FIELD(tp_table_head, fresh, 128, 4);
TP_FROZEN_FIELD(tp_table_head, full_until, 132, 4);
TP_FROZEN_FIELD(tp_table_head, evicted, 136, 8);

TP_FROZEN_FIELD(tp_bucket, slot, 0, 60);
TP_FROZEN_FIELD(tp_bucket, lock, 60, 4);

TP_FROZEN_FIELD(tp_record, control, 0, 8);
TP_FROZEN_FIELD(tp_record, word, 8, 56);

TP_FROZEN(offsetof(struct tp_frame, packet) == 40);
/* The verifier checks that a TP_COLD call is given as much as the function was built for. */
TP_FROZEN(sizeof(struct tp_packet) >= 624);
TP_FROZEN(sizeof(((struct tp_lane *)0)->number) == 8);
TP_FROZEN(sizeof(struct tp_counters) == 128 && TP_MAX_ARRAYS == 24);

TP_FROZEN(TP_NEXT == 0 && TP_DROP == 1 && TP_BOUNCE == 2);
TP_FROZEN(TP_FIRST_FRAGMENT == 1 && TP_LATER_FRAGMENT == 2 && TP_PARTIAL_CHECKSUM == 8);
TP_FROZEN(TP_REWRITTEN == 16 && TP_ROUTE == 32);

TP_FROZEN(TP_FOREVER == 0x0fffffff && TP_FIRM == 1 && TP_PLAIN_VALUE == 5);
TP_FROZEN(TP_BUSY == 1ull << 42 && TP_GENERATION == 1ull << 43 && TP_OWNER_KERNEL == 0x40000000);
