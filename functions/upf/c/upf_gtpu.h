/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* Reads a G-PDU (TS 29.281 5), and the packet in it. */
#pragma once

#include "upf_state.h"

#define GTPU_VERSION_MASK 0xf0
#define GTPU_VERSION 0x30 /* version 1, and GTP rather than GTP' */
#define GTPU_HAS_EXTENSION 0x04
#define GTPU_HAS_OPTIONS 0x07
#define GTPU_ECHO_REQUEST 1
#define GTPU_ECHO_RESPONSE 2
#define GTPU_G_PDU 255
#define GTPU_MAX_EXTENSIONS 8

enum gtpu_extension {
	GTPU_LONG_PDCP = 0x03,
	GTPU_LONG_PDCP_OLD = 0x82,
	GTPU_CONTAINER = 0x85,
	GTPU_PDCP = 0xc0,
	GTPU_MUST_UNDERSTAND = 0x80, /* a bit of any type */
};

/* The PDU session container: TS 38.415 5.5.2. */
#define GTPU_QFI 0x3f
#define GTPU_UPLINK 0x10

struct gtpu {
	u8 flags;
	u8 type;
	u16 length_be; /* of all that follows these eight bytes */
	u32 teid_be;
} TP_WIRE;

struct gtpu_options {
	u16 sequence_be;
	u8 n_pdu;
	u8 next_type;
} TP_WIRE;

/* An extension header of one unit, or the start of a longer one. */
struct gtpu_unit {
	u8 units;
	u8 content[2];
	u8 next_type;
} TP_WIRE;

struct gtpu_datagram {
	struct tp_udp udp;
	struct gtpu gtpu;
} TP_WIRE;

#define UPF_PARSED (-1)

/* Moves `payload` past one extension header. Gives UPF_PARSED, or the reason for a drop. */
tp_inline int gtpu_skip_extension(struct tp_ctx *ctx, struct upf_scratch *s)
{
	const struct gtpu_unit *unit = tp_data(ctx, s->payload, sizeof(*unit));
	u32 type = s->next_type, size;
	const u8 *next_type;

	if (!unit || !unit->units)
		return MALFORMED;
	size = unit->units * sizeof(*unit);
	next_type = tp_data(ctx, s->payload + size - 1, 1);
	if (!next_type || s->payload + size > s->end)
		return MALFORMED;
	if (type == GTPU_CONTAINER) {
		s->qfi = unit->content[1] & GTPU_QFI;
	} else if (type == GTPU_PDCP || type == GTPU_LONG_PDCP || type == GTPU_LONG_PDCP_OLD) {
		if (unit->units != (type == GTPU_PDCP ? 1 : 2))
			return MALFORMED;
		s->pdcp_type = type;
		s->pdcp_at = s->payload;
	} else if (type & GTPU_MUST_UNDERSTAND) {
		return UNKNOWN_EXTENSION;
	}
	s->next_type = *next_type;
	s->payload += size;
	return UPF_PARSED;
}

/* Moves `payload` past the optional fields, and any chain of extension headers. */
tp_inline int gtpu_skip_options_body(struct tp_ctx *ctx, u64 flags)
{
	struct upf_scratch *s = tp_scratch(ctx);
	const struct gtpu_options *options = tp_data(ctx, s->payload, sizeof(*options));

	s->payload += sizeof(*options);
	if (!options || s->payload > s->end)
		return MALFORMED;
	s->next_type = flags & GTPU_HAS_EXTENSION ? options->next_type : 0;
	tp_barrier();
#pragma nounroll
	for (u64 i = 0; i < GTPU_MAX_EXTENSIONS && s->next_type; i++) {
		int fault = gtpu_skip_extension(ctx, s);

		if (fault != UPF_PARSED)
			return fault;
		tp_barrier();
	}
	return s->next_type ? MALFORMED : UPF_PARSED;
}
TP_COLD(gtpu_skip_options, gtpu_skip_options_body);

/* Finds the payload of a G-PDU. Gives UPF_PARSED, or the reason for a drop. */
tp_inline int gtpu_parse(struct tp_ctx *ctx, struct upf_scratch *s)
{
	const struct tp_headers *headers = tp_headers(ctx);
	u32 l4 = headers->l4, payload = l4 + sizeof(struct gtpu_datagram), length;
	const struct gtpu_datagram *datagram = tp_data(ctx, l4, sizeof(*datagram));
	u8 flags;

	if (!datagram)
		return MALFORMED;
	length = tp_be16(datagram->gtpu.length_be);
	if (tp_unlikely(length + sizeof(*datagram) > tp_be16(datagram->udp.length_be)))
		return MALFORMED;
	flags = datagram->gtpu.flags;
	s->gtpu = l4 + sizeof(struct tp_udp);
	s->end = payload + length;
	s->pdcp_type = 0;
	s->qfi = UPF_NO_QFI;
	s->payload = payload;
	return flags & GTPU_HAS_OPTIONS ? gtpu_skip_options(ctx, flags) : UPF_PARSED;
}

/* Makes the headers those of the payload. Their family is 0 unless it is a sound IP packet. */
tp_inline int gtpu_parse_payload_body(struct tp_ctx *ctx, u64 unused)
{
	const struct upf_scratch *s = tp_scratch(ctx);
	const u8 *first = tp_data(ctx, s->payload, 1);
	struct tp_headers *headers = tp_headers(ctx);
	u8 family = first && s->payload < s->end ? *first >> 4 : 0;

	if (tp_parse_ip(ctx, headers, family, s->payload, s->end)) {
		headers->flow.word = 0;
		headers->flags = 0;
	}
	return 0;
}
TP_COLD(gtpu_parse_payload, gtpu_parse_payload_body);
