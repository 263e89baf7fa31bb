apiVersion: v2
name: member-agent
description: The rayfleet agent, which runs RayServices in one Kubernetes cluster and links it to a fleet
type: application
version: 0.2.0
appVersion: 0.2.0
