//! Network namespaces and veth topologies for tests and demos.
