/* SPDX-License-Identifier: GPL-2.0-only OR MIT OR Apache-2.0 */
/* The egress stage's counters, which its programs at TC share. */
#pragma once

#include <twinpath/function.h>

enum {
	TTL_EXPIRED,
	TOO_BIG,
	ERRORS_SENT,
	SLOW_NO_ROUTE,
	SLOW_NO_PORT,
	SLOW_NO_NEIGHBOUR,
	SLOW_FRAGMENT,
	SLOW_ERROR,
	FOR_HOST,
	NO_GATEWAY,
	SLOW_MERGED,
	SLOW_STANDBY,
	LOOKUPS,
	SLOW_CONFIRM,
	SLOW_FILTER,
	SLOW_IPSEC,
	SLOW_RP_FILTER,
	PAST_FILTERS,
	IPSEC_REQUIRED,
	RP_FILTER,
	NO_SERVICE,
	NO_SLOW_PATH,
	SLOW_CLOSE,
	REDIRECT,
};

TP_COUNTERS(
	[TTL_EXPIRED] = TP_DROPS("ttl_expired"), [TOO_BIG] = TP_DROPS("too_big"),
	[ERRORS_SENT] = TP_COUNTS("icmp_errors_sent"), [SLOW_NO_ROUTE] = TP_COUNTS("slow_no_route"),
	[SLOW_NO_PORT] = TP_COUNTS("slow_no_port"),
	[SLOW_NO_NEIGHBOUR] = TP_COUNTS("slow_no_neighbour"),
	[SLOW_FRAGMENT] = TP_COUNTS("slow_to_fragment"),
	[SLOW_ERROR] = TP_COUNTS("slow_icmp_error"), [FOR_HOST] = TP_DROPS("subscriber_to_host"),
	[NO_GATEWAY] = TP_DROPS("not_sent_to_gateway"), [SLOW_MERGED] = TP_COUNTS("slow_merged"),
	[SLOW_STANDBY] = TP_COUNTS("slow_inactive_member"), [LOOKUPS] = TP_COUNTS("fib_lookups"),
	[SLOW_CONFIRM] = TP_COUNTS("slow_to_confirm"),
	[SLOW_FILTER] = TP_COUNTS("slow_host_filter"), [SLOW_IPSEC] = TP_COUNTS("slow_ipsec"),
	[SLOW_RP_FILTER] = TP_COUNTS("slow_rp_filter"),
	[PAST_FILTERS] = TP_COUNTS("resolved_past_filters"),
	[IPSEC_REQUIRED] = TP_DROPS("ipsec_required"), [RP_FILTER] = TP_DROPS("rp_filter"),
	[NO_SERVICE] = TP_DROPS("no_service"), [NO_SLOW_PATH] = TP_DROPS("no_slow_path"),
	[SLOW_CLOSE] = TP_COUNTS("slow_to_close"), [REDIRECT] = TP_DROPS("icmp_redirect"));
