/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* What the control code gives balancer.c. */
#pragma once

#include <twinpath/address_filter_layout.h>

#include "conntrack/session_layout.h"

#define BALANCER_MAGLEV_SIZE 65537
/* A service is in one of this many slots from where its hash points. */
#define BALANCER_SERVICE_PROBES 4
/* The heir in a service whose backends take no new flows. */
#define BALANCER_NOBODY 0xffffffff
#define BALANCER_ID_BLOCK 64
#define BALANCER_PORT_HANDS 16384
#define BALANCER_VISITS 65536
#define BALANCER_DISPLACED 256
/* The protocol of an entry that says only that some service has its address. */
#define BALANCER_ANY_PROTOCOL 255

enum balancer_flag {
	BALANCER_AFFINITY = 1 << 0,
	BALANCER_SNAT = 1 << 1,
	BALANCER_DSR = 1 << 2,
	BALANCER_SHARED = 1 << 3,
	BALANCER_CAPPED = 1 << 4,
	BALANCER_DNAT = 1 << 5,
};

/* The filters of the backends' addresses. They have those that have been removed too. */
enum balancer_filter {
	BALANCER_DNAT_BACKENDS,
	BALANCER_OTHER_BACKENDS,
};

struct balancer_settings {
	struct tp_seed service_seed;
	struct tp_seed maglev_seed; /* the same on every machine */
	struct tp_seed pool_seed;
	struct tp_seed visit_seed;
	struct session_timeouts timeouts;
	u32 service_slots;
	u32 flags; /* all that some service has, or some session may */
	u32 first_port; /* of those for source translation */
	u32 ports;
	struct tp_addr tunnel_sources[2]; /* IPv4, IPv6 */
	struct tp_address_filter addresses; /* the services' */
};

struct balancer_service {
	struct tp_flow key; /* without a source; all zero in an empty slot */
	u32 maglev; /* where its table begins, in words */
	u32 first_backend;
	u32 first_source;
	u8 sources;
	u8 slot_order; /* a slot of that table has two to this power of bits */
	u16 flags;
	u32 first_slot; /* of those for its cap */
	u32 cap; /* on its sessions, or zero */
};

/* The control code changes these and the tables under traffic: see src/tables/rows.rs. */
struct balancer_backend {
	struct tp_addr address;
	u32 port_be; /* zero under direct return */
	u32 heir; /* unless zero, one more than the backend that gets its new flows */
};

/* As session_set_source() takes it. */
struct balancer_source {
	u64 value;
};

/* Where the search for a port goes on, in a pool that has none free. */
struct balancer_hand {
	u64 next;
	u64 is_full; /* the last search found none at random */
};

/* Identifications for wrapped IPv4: the next block of all CPU slots, then each CPU slot's last one. */
struct balancer_ids {
	u64 next;
	u64 unused[7];
};

/* A connection under direct return whose session a SYN has taken. */
struct balancer_displaced {
	u64 place; /* its flow's bucket and tag */
	u64 end; /* of what the client has sent */
	struct tp_addr backend;
};
