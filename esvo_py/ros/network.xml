<?xml version="1.0" encoding="UTF-8"?>
<!-- Fast DDS as it comes, but fit for messages of megabytes. -->
<profiles xmlns="http://www.eprosima.com">
  <transport_descriptors>
    <!-- A frame does not fit the default segment of 0.5 MB. -->
    <transport_descriptor>
      <transport_id>memory</transport_id>
      <type>SHM</type>
      <segment_size>${ESVO_SEGMENT_BYTES}</segment_size>
      <maxMessageSize>2097152</maxMessageSize>
    </transport_descriptor>
    <transport_descriptor>
      <transport_id>udp</transport_id>
      <type>UDPv4</type>
      <sendBufferSize>4194304</sendBufferSize>
      <receiveBufferSize>4194304</receiveBufferSize>
    </transport_descriptor>
  </transport_descriptors>
  <participant profile_name="esvo" is_default_profile="true">
    <rtps>
      <userTransports><transport_id>memory</transport_id><transport_id>udp</transport_id></userTransports>
      <useBuiltinTransports>false</useBuiltinTransports>
    </rtps>
  </participant>
</profiles>
