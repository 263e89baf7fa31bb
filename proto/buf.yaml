version: v2
lint:
  use: [STANDARD]
  service_suffix: Api
  # On these streams the server asks, and the client answers.
  ignore_only:
    RPC_REQUEST_RESPONSE_UNIQUE: [rayfleet/v1/checkups.proto]
    RPC_REQUEST_STANDARD_NAME: [rayfleet/v1/checkups.proto]
    RPC_RESPONSE_STANDARD_NAME: [rayfleet/v1/checkups.proto]
