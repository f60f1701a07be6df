"""OpenVINO's CPU device."""
