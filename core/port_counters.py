"""The counters of an InfiniBand or RoCE port that are kept, under node-exporter's names."""

PREFIX = "node_infiniband_"
RATE, STATE = "rate_bytes_per_second", "state_id"
ACTIVE_STATE = 4

# A sound link counts none of these. The words complete "the port counted 3 ...".
ERRORS = {
    "link_downed_total": "link losses",
    "link_error_recovery_total": "link recoveries",
    "symbol_error_total": "symbol errors",
    "port_errors_received_total": "bad packets",
    "port_receive_remote_physical_errors_total": "packets marked bad on their way",
    "local_link_integrity_errors_total": "link integrity errors",
    "excessive_buffer_overrun_errors_total": "buffer overruns",
    "port_discards_transmitted_total": "discarded packets",
    "rx_icrc_encapsulated_errors_total": "RoCE checksum errors",
    "local_ack_timeout_errors_total": "acknowledgement timeouts",
    "packet_sequence_errors_total": "sequence errors",
    "roce_adp_retransmits_total": "retransmissions",
}
# A busy link counts these too, so they mean something only beside other ports' counts.
CONGESTION = {
    "port_transmit_wait_total": "ticks spent waiting to send",
    "rp_cnp_packets_handled_total": "congestion notices",
    "np_ecn_marked_roce_packets_received_total": "packets marked for congestion",
    "out_of_sequence_packets_received_total": "packets out of sequence",
}
_KEPT = frozenset((RATE, STATE, *ERRORS, *CONGESTION))


def counter_of(metric: str) -> str | None:
    """Some paths drop a counter's `_total`."""
    if not metric.startswith(PREFIX):
        return None
    name = metric.removeprefix(PREFIX)
    return next((known for known in (name, f"{name}_total") if known in _KEPT), None)
