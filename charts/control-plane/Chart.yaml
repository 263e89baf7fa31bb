apiVersion: v2
name: control-plane
description: The rayfleet control plane, which holds the services and decides where they run
type: application
version: 0.2.0
appVersion: 0.2.0
