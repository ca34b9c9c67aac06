// NVRTC has no C library, but declares by itself what device code may use of this header.
