//! The numbers that TS 29.244 assigns. Each type can also hold one that has no name here.

use std::fmt;

macro_rules! numbers {
    ($(#[$doc:meta])* $name:ident($int:ty): $($constant:ident = $value:literal, $text:literal;)+) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub $int);

        impl $name {
            $(#[doc = $text] pub const $constant: Self = Self($value);)+
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => f.write_str($text),)+
                    other => other.fmt(f),
                }
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }
    };
}

numbers! {
    /// The type of a message (7.3).
    MessageType(u8):
    HEARTBEAT_REQUEST = 1, "Heartbeat Request";
    HEARTBEAT_RESPONSE = 2, "Heartbeat Response";
    PFD_MANAGEMENT_REQUEST = 3, "PFD Management Request";
    PFD_MANAGEMENT_RESPONSE = 4, "PFD Management Response";
    ASSOCIATION_SETUP_REQUEST = 5, "Association Setup Request";
    ASSOCIATION_SETUP_RESPONSE = 6, "Association Setup Response";
    ASSOCIATION_UPDATE_REQUEST = 7, "Association Update Request";
    ASSOCIATION_UPDATE_RESPONSE = 8, "Association Update Response";
    ASSOCIATION_RELEASE_REQUEST = 9, "Association Release Request";
    ASSOCIATION_RELEASE_RESPONSE = 10, "Association Release Response";
    VERSION_NOT_SUPPORTED = 11, "Version Not Supported";
    SESSION_SET_DELETION_REQUEST = 14, "Session Set Deletion Request";
    SESSION_SET_DELETION_RESPONSE = 15, "Session Set Deletion Response";
    SESSION_ESTABLISHMENT_REQUEST = 50, "Session Establishment Request";
    SESSION_ESTABLISHMENT_RESPONSE = 51, "Session Establishment Response";
    SESSION_MODIFICATION_REQUEST = 52, "Session Modification Request";
    SESSION_MODIFICATION_RESPONSE = 53, "Session Modification Response";
    SESSION_DELETION_REQUEST = 54, "Session Deletion Request";
    SESSION_DELETION_RESPONSE = 55, "Session Deletion Response";
    SESSION_REPORT_REQUEST = 56, "Session Report Request";
    SESSION_REPORT_RESPONSE = 57, "Session Report Response";
}

impl MessageType {
    /// The type that answers this request.
    pub fn response(self) -> Self {
        Self(self.0.wrapping_add(1))
    }

    /// Whether the header must have a SEID.
    pub fn is_for_session(self) -> bool {
        (50..100).contains(&self.0)
    }
}

numbers! {
    /// The outcome of a request (8.2.1).
    Cause(u8):
    ACCEPTED = 1, "accepted";
    REJECTED = 64, "rejected";
    NO_SUCH_SESSION = 65, "no such session";
    MANDATORY_IE_MISSING = 66, "mandatory IE missing";
    CONDITIONAL_IE_MISSING = 67, "conditional IE missing";
    INVALID_LENGTH = 68, "invalid length";
    IE_INCORRECT = 69, "IE incorrect";
    INVALID_F_TEID_ALLOCATION = 71, "invalid F-TEID allocation option";
    NO_ASSOCIATION = 72, "no association";
    RULE_FAILURE = 73, "rule failure";
    CONGESTION = 74, "congestion";
    NO_RESOURCES = 75, "no resources";
    NOT_SUPPORTED = 76, "not supported";
}

numbers! {
    /// The type of an information element (8.1.2).
    IeType(u16):
    CREATE_PDR = 1, "Create PDR";
    PDI = 2, "PDI";
    CREATE_FAR = 3, "Create FAR";
    FORWARDING_PARAMETERS = 4, "Forwarding Parameters";
    CREATE_URR = 6, "Create URR";
    CREATE_QER = 7, "Create QER";
    CREATED_PDR = 8, "Created PDR";
    UPDATE_PDR = 9, "Update PDR";
    UPDATE_FAR = 10, "Update FAR";
    UPDATE_FORWARDING_PARAMETERS = 11, "Update Forwarding Parameters";
    UPDATE_BAR_IN_RESPONSE = 12, "Update BAR (report response)";
    UPDATE_URR = 13, "Update URR";
    UPDATE_QER = 14, "Update QER";
    REMOVE_PDR = 15, "Remove PDR";
    REMOVE_FAR = 16, "Remove FAR";
    REMOVE_URR = 17, "Remove URR";
    REMOVE_QER = 18, "Remove QER";
    CAUSE = 19, "Cause";
    SOURCE_INTERFACE = 20, "Source Interface";
    F_TEID = 21, "F-TEID";
    NETWORK_INSTANCE = 22, "Network Instance";
    SDF_FILTER = 23, "SDF Filter";
    APPLICATION_ID = 24, "Application ID";
    GATE_STATUS = 25, "Gate Status";
    MBR = 26, "MBR";
    PRECEDENCE = 29, "Precedence";
    TRANSPORT_LEVEL_MARKING = 30, "Transport Level Marking";
    VOLUME_THRESHOLD = 31, "Volume Threshold";
    TIME_THRESHOLD = 32, "Time Threshold";
    REPORTING_TRIGGERS = 37, "Reporting Triggers";
    REDIRECT_INFORMATION = 38, "Redirect Information";
    REPORT_TYPE = 39, "Report Type";
    OFFENDING_IE = 40, "Offending IE";
    DESTINATION_INTERFACE = 42, "Destination Interface";
    UP_FUNCTION_FEATURES = 43, "UP Function Features";
    APPLY_ACTION = 44, "Apply Action";
    DOWNLINK_DATA_SERVICE_INFORMATION = 45, "Downlink Data Service Information";
    MODIFICATION_FLAGS = 49, "PFCPSMReq-Flags";
    REPORT_RESPONSE_FLAGS = 50, "PFCPSRRsp-Flags";
    PDR_ID = 56, "PDR ID";
    F_SEID = 57, "F-SEID";
    APPLICATION_PFDS = 58, "Application ID's PFDs";
    PFD_CONTEXT = 59, "PFD Context";
    NODE_ID = 60, "Node ID";
    PFD_CONTENTS = 61, "PFD Contents";
    MEASUREMENT_METHOD = 62, "Measurement Method";
    USAGE_REPORT_TRIGGER = 63, "Usage Report Trigger";
    MEASUREMENT_PERIOD = 64, "Measurement Period";
    VOLUME_MEASUREMENT = 66, "Volume Measurement";
    DURATION_MEASUREMENT = 67, "Duration Measurement";
    VOLUME_QUOTA = 73, "Volume Quota";
    TIME_QUOTA = 74, "Time Quota";
    START_TIME = 75, "Start Time";
    END_TIME = 76, "End Time";
    QUERY_URR = 77, "Query URR";
    USAGE_IN_MODIFICATION = 78, "Usage Report (modification response)";
    USAGE_IN_DELETION = 79, "Usage Report (deletion response)";
    USAGE_IN_REPORT = 80, "Usage Report (report request)";
    URR_ID = 81, "URR ID";
    DOWNLINK_DATA_REPORT = 83, "Downlink Data Report";
    OUTER_HEADER_CREATION = 84, "Outer Header Creation";
    CREATE_BAR = 85, "Create BAR";
    UPDATE_BAR = 86, "Update BAR";
    REMOVE_BAR = 87, "Remove BAR";
    BAR_ID = 88, "BAR ID";
    USAGE_INFORMATION = 90, "Usage Information";
    UE_IP_ADDRESS = 93, "UE IP Address";
    OUTER_HEADER_REMOVAL = 95, "Outer Header Removal";
    RECOVERY_TIME_STAMP = 96, "Recovery Time Stamp";
    ERROR_INDICATION_REPORT = 99, "Error Indication Report";
    MEASUREMENT_INFORMATION = 100, "Measurement Information";
    UR_SEQN = 104, "UR-SEQN";
    ACTIVATE_PREDEFINED_RULES = 106, "Activate Predefined Rules";
    FAR_ID = 108, "FAR ID";
    QER_ID = 109, "QER ID";
    PDN_TYPE = 113, "PDN Type";
    FAILED_RULE_ID = 114, "Failed Rule ID";
    RQI = 123, "RQI";
    QFI = 124, "QFI";
    QUERY_URR_REFERENCE = 125, "Query URR Reference";
    TRAFFIC_ENDPOINT_ID = 131, "Traffic Endpoint ID";
    ETHERNET_PACKET_FILTER = 132, "Ethernet Packet Filter";
    SUGGESTED_BUFFERING_PACKETS_COUNT = 140, "Suggested Buffering Packets Count";
    PAGING_POLICY_INDICATOR = 158, "Paging Policy Indicator";
    QUOTA_VALIDITY_TIME = 181, "Quota Validity Time";
    ESTABLISHMENT_FLAGS = 186, "PFCPSEReq-Flags";
}
